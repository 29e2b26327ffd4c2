"""Saying that a run will not fit, or did not, and which settings would help."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from perdure.building.config import RunConfig
from perdure.distributed import memory
from perdure.preflight.memory_estimate import MemoryEstimate
from perdure.reporting.text import size
from perdure.system.errors import RunError, is_out_of_memory, one_line


def shortfalls(config: RunConfig, needed: MemoryEstimate) -> list[str]:
    """A sentence for each kind of memory that this machine has too little of."""
    if needed.device and not torch.cuda.is_available():  # the plan is for another machine
        return []
    found, on_the_host = [], needed.host * config.trainer.devices
    if on_the_host > (there_is := memory.host_capacity()):
        remedy = "Ask for more, or use fewer devices on each machine." if needed.device else remedies(config)
        found.append(f"{size(on_the_host)} of main memory, and this machine has {size(there_is)}. {remedy}")
    if needed.device and needed.device > (there_is := _gpu_capacity()):
        found.append(f"{size(needed.device)} on each GPU, which has {size(there_is)}. {remedies(config)}")
    return [f"This run needs about {text}" for text in found]


def exceeds_its_device(config: RunConfig, needed: MemoryEstimate) -> bool:
    """Whether the memory in which the model computes is too small: a GPU's, or on a CPU the main memory."""
    if not needed.device:
        return needed.host * config.trainer.devices > memory.host_capacity()
    return torch.cuda.is_available() and needed.device > _gpu_capacity()


def _gpu_capacity() -> int:
    return torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory


def remedies(config: RunConfig) -> str:
    """The settings that the run does not use yet."""
    model, train, settings = config.model, config.train, []
    if hasattr(model, "quantize"):
        if vars(model)["dtype"] == "float32":
            settings.append("model.dtype=bfloat16")
        if not vars(model)["gradient_checkpointing"]:
            settings.append("model.gradient_checkpointing=true")
        if config.quantize != "nf4" and not config.trainer.shards:
            settings.append("model.quantize=nf4")
        if config.quantize == "none" and config.trainer.world_size > 1 and not config.trainer.shards:
            settings.append("trainer.strategy=fsdp")
        settings.append("a lower model.max_length")
    if train.batch_size > config.trainer.world_size:
        settings.append("a lower train.batch_size with a higher train.accumulate")
    if train.eval_batch_size > 1:
        settings.append("a lower train.eval_batch_size")
    if config.method.penalty_space == "product":
        settings.append("method.space=kronecker")
    return f"These need less: {'; '.join(settings or ['a smaller model'])}. `perdure plan` says how much."


@contextmanager
def explained_failures(config: RunConfig) -> Iterator[None]:
    """Turn PyTorch's errors for too little memory, and for a kernel that does not repeat, into ones with a remedy."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if isinstance(error, RunError):
            raise
        if is_out_of_memory(error):
            raise RunError(f"Out of memory ({one_line(error)[:200]}). {remedies(config)}") from error
        kernel, found, _ = str(error).partition(" does not have a deterministic implementation")
        if found:
            raise RunError(
                f"This model uses {kernel}, which cannot repeat to the bit on a GPU. Set trainer.deterministic=false."
            ) from error
        raise
