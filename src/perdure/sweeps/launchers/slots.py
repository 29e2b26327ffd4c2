"""A machine's devices as slots that jobs take and give back."""

import logging
from collections.abc import Mapping
from typing import Any

from perdure.system.errors import InputError

log = logging.getLogger(__name__)


class Slots:
    def __init__(self, devices: list[str], per_device: int) -> None:
        self.load = dict.fromkeys(devices, 0)
        self._per_device = per_device

    def __len__(self) -> int:
        return len(self.load) * self._per_device

    def take(self, count: int) -> list[str] | None:
        """A slot on each of `count` different devices, the least busy first; None if there are too few."""
        free = sorted((d for d, jobs in self.load.items() if jobs < self._per_device), key=self.load.__getitem__)
        if len(free) < count:
            return None
        for device in free[:count]:
            self.load[device] += 1
        return free[:count]

    def give_back(self, devices: list[str]) -> None:
        for device in devices:
            self.load[device] -= 1


def gpu_ids(wanted: Any, gpus: int, environment: Mapping[str, str]) -> list[str]:
    """The GPUs for `hydra.launcher.devices`, as CUDA_VISIBLE_DEVICES names them. Empty means CPU workers.

    Where that variable is set, numbers in `wanted` are positions in it, as they are for PyTorch.
    """
    listed = environment.get("CUDA_VISIBLE_DEVICES")
    if listed is None:
        visible = [str(index) for index in range(gpus)]
    else:
        visible = [name.strip() for name in listed.split(",") if name.strip() not in ("", "-1")]
    if isinstance(wanted, list):
        if listed is None and not gpus:
            visible = [str(index) for index in range(max(wanted) + 1)]
        if max(wanted) >= len(visible):
            raise InputError(
                f"hydra.launcher.devices={wanted}, but {len(visible)} GPUs are visible. "
                "They are numbered from 0, within CUDA_VISIBLE_DEVICES if that is set."
            )
        visible = [visible[index] for index in wanted]
    elif wanted is not None and visible:
        if wanted > len(visible):
            raise InputError(f"hydra.launcher.devices={wanted}, but only {len(visible)} GPUs are visible.")
        visible = visible[:wanted]
    if visible and not gpus:
        log.warning("PyTorch sees no GPU. The jobs take turns on GPUs %s, but compute on the CPU.", ",".join(visible))
    return visible
