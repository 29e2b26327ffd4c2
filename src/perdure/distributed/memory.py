"""The memory that a run holds, the most that it has held, and how much there is."""

import os
import re
import resource
import sys
from contextlib import suppress
from pathlib import Path

import torch


def forget_peak(device: torch.device) -> None:
    """Reset the peaks, so that an earlier run in this process does not count. For main memory, only Linux can."""
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")
    if device.type == "cuda" and torch.cuda.is_initialized():
        torch.cuda.reset_peak_memory_stats(device)


def peak_bytes() -> int:
    """The peak of this process's resident memory, libraries included."""
    return _of_this_process("VmHWM")


def resident_bytes() -> int:
    return _of_this_process("VmRSS")


def host_capacity() -> int:
    """The machine's main memory, or the limit that a container or a cluster's job has."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    with suppress(OSError):
        root = Path("/sys/fs/cgroup")
        group = root / Path("/proc/self/cgroup").read_text().rpartition("::/")[2].strip()
        files = (folder / "memory.max" for folder in (group, *group.parents) if folder.is_relative_to(root))
        limits += [int(text) for file in files if file.exists() and (text := file.read_text().strip()).isdigit()]
    return min(limits)


def _of_this_process(field: str) -> int:
    """Read a size from /proc/self/status. Where there is no /proc, return the peak resident memory."""
    with suppress(OSError):
        if found := re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text()):
            return int(found[1]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def peak_gpu_bytes(device: torch.device) -> int:
    return torch.cuda.max_memory_allocated(device) if device.type == "cuda" else 0
