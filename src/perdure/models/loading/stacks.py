"""Finding the stacks of repeated blocks in a transformers model."""

from torch import nn


def stacks_of(model: nn.Module) -> dict[str, nn.ModuleList]:
    """Each list of blocks, by its path."""
    from transformers.modeling_layers import GradientCheckpointingLayer

    lists = {path: module for path, module in model.named_modules() if isinstance(module, nn.ModuleList) and module}
    return {path: blocks for path, blocks in lists.items() if isinstance(blocks[0], GradientCheckpointingLayer)}
