"""A Hugging Face text or vision model whose pooled states feed linear heads."""

import inspect
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import takewhile
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from perdure.fisher.signals import evaluation_mode
from perdure.models.hf_network import HubNetwork
from perdure.models.network import replaced_forwards, running_statistics
from perdure.seeding import borrowed_generators


class _Reached(Exception):
    """Ends a forward pass early, with a block's output."""


class PooledNetwork(HubNetwork):
    """With `classifier`, the backbone is transformers' own classifier less the final layer at that path.

    So whatever an architecture does to pool, an exported classifier agrees with it by construction.
    """

    def __init__(
        self,
        backbone: Any,
        source: str,
        pooling: str = "mean",
        classifier: str | None = None,
        tower: str | None = None,
    ) -> None:
        """`tower` names the part that reads the inputs, in a model that has one for text and one for images."""
        final: Any = backbone.get_submodule(classifier) if classifier else None
        config = backbone.get_submodule(tower).config if tower else backbone.config.get_text_config()
        super().__init__(backbone, source, getattr(config, "hidden_size", 0) if final is None else final.in_features)
        self.pooling = pooling
        self.classifier = classifier
        self.resized = False  # whether images come at another size than the model's own
        self.encoder_only = backbone.config.is_encoder_decoder and final is None
        self._tower = tower
        self._accepted = set(inspect.signature(self._body().forward).parameters)
        if any(getattr(module, "is_causal", False) for module in backbone.modules()):
            self._accepted.discard("token_type_ids")  # GPT-2 would add a word's embedding for each
        if classifier:
            self.heads.with_bias = final.bias is not None
            backbone.set_submodule(classifier, nn.Identity())
        # Parts that are never used leave the tree, so that nothing adapts them or waits for their gradient.
        is_unused = {"decoder": self.encoder_only, "pooler": pooling == "mean"}
        unused = [name for name in is_unused if is_unused[name] and not classifier]
        if tower:
            unused = [name for name, _ in backbone.named_children() if name != tower]
        parts = {name: getattr(backbone, name, None) for name in unused}
        self._spare = {name: part for name, part in parts.items() if part is not None and list(part.parameters())}
        for name in self._spare:
            setattr(backbone, name, None)
        for layer in running_statistics(backbone):
            layer.forward = partial(_also_for_a_single_value, layer)

    def features(self, inputs: Mapping[str, Tensor]) -> Tensor:
        if "features" in inputs:
            return inputs["features"]
        if "prefix_states" not in inputs:
            return self._computed(inputs)
        with replaced_forwards(dict.fromkeys(self._frozen_blocks(), lambda *_, **__: inputs["prefix_states"])):
            return self._computed(inputs)

    def prefix_states(self, inputs: Mapping[str, Tensor]) -> Tensor | None:
        if not any(parameter.requires_grad for parameter in self.backbone.parameters()):
            return self._computed(inputs)
        if not (blocks := self._frozen_blocks()):
            return None

        def stop(_: nn.Module, __: Any, output: Any) -> None:
            raise _Reached(output)

        try:
            with blocks[-1].register_forward_hook(stop):
                self._computed(inputs)
        except _Reached as reached:  # T5's blocks hand on more than their states, and cannot be skipped
            return reached.args[0] if isinstance(reached.args[0], Tensor) else None
        return None

    def _frozen_blocks(self) -> list[nn.Module]:
        """Those before the first that trains, if nothing outside the blocks does."""
        stacks = list(self.stacks().values())
        outside = set(self.backbone.parameters()) - {p for stack in stacks for p in stack.parameters()}
        if len(stacks) != 1 or any(parameter.requires_grad for parameter in outside):
            return []
        return list(takewhile(lambda block: not any(p.requires_grad for p in block.parameters()), stacks[0]))

    def _computed(self, inputs: Mapping[str, Tensor]) -> Tensor:
        arguments: dict[str, Any] = {"use_cache": False, "interpolate_pos_encoding": self.resized, **inputs}
        output = self._body()(**{key: value for key, value in arguments.items() if key in self._accepted})
        if self.classifier:
            return output.logits
        hidden = output.last_hidden_state
        if hidden.dim() == 4:  # a convolutional network's [examples, channels, height, width]
            return hidden.mean((2, 3))
        mask = inputs.get("attention_mask", hidden.new_ones(hidden.shape[:2], dtype=torch.long))
        if self.pooling == "mean":
            return (hidden * mask.unsqueeze(-1)).sum(1) / mask.sum(1, keepdim=True)
        return hidden[torch.arange(len(hidden)), mask.sum(1) - 1]  # a model with no classifier class, like Mamba

    def read_images(self, processor: Any, size: int | None) -> None:
        self.processor, self.resized = processor, size is not None
        if size is not None and hasattr(processor, "crop_pct"):  # ResNet's and ConvNeXt's, which crop a square
            processor.size, processor.crop_pct = type(processor.size)(shortest_edge=size), 1.0
        elif size is not None:
            processor.size, processor.do_center_crop = type(processor.size)(height=size, width=size), False
        self.image_inputs = self._pixel_values
        if not self.classifier and not next(self.parameters()).is_meta:  # few vision configs state their last width
            with torch.no_grad(), evaluation_mode(self), borrowed_generators():
                self.width = self._computed(self._pixel_values([np.zeros((32, 32), np.uint8)])).shape[1]

    def whole_model(self, head: nn.Module | None = None, labels: Sequence[str] = ()) -> Any:
        for name, part in self._spare.items():
            setattr(self.backbone, name, part)
        model: Any = self.backbone
        if self.classifier and head is None:
            return model.base_model
        if self.classifier:
            model.set_submodule(self.classifier, head)
            model.num_labels, model.config.id2label = len(labels), dict(enumerate(labels))
            model.config.label2id = {label: index for index, label in enumerate(labels)}
        return model

    def _pixel_values(self, images: list[np.ndarray]) -> dict[str, Tensor]:
        config = getattr(self.backbone.config, "vision_config", self.backbone.config)
        mode = "L" if getattr(config, "num_channels", 3) == 1 else "RGB"
        converted = [Image.fromarray(image).convert(mode) for image in images]
        return {"pixel_values": self.processor(images=converted, return_tensors="pt")["pixel_values"]}

    def _body(self) -> Any:
        backbone: Any = self.backbone
        return backbone.get_encoder() if self.encoder_only else backbone.get_submodule(self._tower or "")

    def _text_tower(self) -> Any:
        return self.backbone.get_submodule(self._tower or "")


def final_layer(model: Any) -> str:
    """The path of the layer that gives a transformers classifier its logits."""
    inside = set() if model.base_model is model else set(model.base_model.modules())
    return [path for path, m in model.named_modules() if isinstance(m, nn.Linear) and m not in inside][-1]


def _also_for_a_single_value(norm: Any, x: Tensor) -> Tensor:
    """An epoch's last batch may be one image, shrunk to one pixel, which has no variance to be normalised by."""
    with evaluation_mode(norm) if x.numel() == x.shape[1] else nullcontext():
        return type(norm).forward(norm, x)
