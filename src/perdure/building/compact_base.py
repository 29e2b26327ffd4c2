"""A base that is quantised or sharded: which of its weights are, and what cannot work with that."""

from torch import nn

from perdure.adapters.base import NoAdapter
from perdure.building.config import RunConfig
from perdure.models.hf.network import HubNetwork
from perdure.models.loading.quantized import quantizable_layers
from perdure.models.loading.sharding import shardable
from perdure.models.network import Network
from perdure.system.errors import InputError
from perdure.system.warning_log import warn


def parameters_of(config: RunConfig, network: Network) -> set[nn.Parameter]:
    """Those that the run will quantise or shard, of a base that has no adapter yet."""
    if isinstance(config.adapter, NoAdapter) and getattr(config.model, "dtype", "float32") != "float32":
        raise InputError("model.dtype is that of a frozen base, and adapter=none trains it all. Leave it at float32.")
    if (setting := _setting(config)) is None:
        return set()
    if config.quantize != "none" and config.trainer.shards:
        raise InputError(f"{setting} cannot work with trainer.strategy=fsdp. Choose one of the two.")
    if config.trainer.precision == "bf16-true":
        raise InputError(f"{setting} cannot work with trainer.precision=bf16-true. Set model.dtype=bfloat16 instead.")
    if config.growth.reshapes:
        raise InputError(f"{setting} cannot work with growth={config.growth.kind}, which copies the base. Use rank.")
    if config.quantize != "none":
        found = {layer.weight for layer in quantizable_layers(network.backbone).values()}
    else:
        has_blocks = not isinstance(network, HubNetwork) or network.stacks()
        found = shardable(network.backbone, network.blocks()) if has_blocks else set()
    if not found:
        raise InputError(f"{setting} finds no layers of {network.source} to work on. Leave it out.")
    embeddings = {module.weight for module in network.modules() if isinstance(module, nn.Embedding)}
    in_blocks = {parameter for block in network.blocks() for parameter in block.parameters()} - embeddings
    if (share := _size(found & in_blocks) / _size(in_blocks)) < 0.5:
        warn(f"{setting} covers only {share:.0%} of the blocks' weights, as the rest are not in plain linear layers.")
    return found


def check_frozen(config: RunConfig, network: Network, compact: set[nn.Parameter]) -> None:
    """Once the adapter and the method have chosen what trains."""
    for name, parameter in network.backbone.named_parameters():
        if parameter.requires_grad and parameter in compact:
            raise InputError(
                f"{_setting(config)} needs a frozen base, but with adapter={config.choices.get('adapter')} and "
                f"{config.method_name}, {name} trains. Use adapter=lora, or leave that setting out."
            )


def _setting(config: RunConfig) -> str | None:
    if config.quantize != "none":
        return f"model.quantize={config.quantize}"
    return "trainer.strategy=fsdp" if config.trainer.shards else None


def _size(parameters: set[nn.Parameter]) -> int:
    return sum(parameter.numel() for parameter in parameters)
