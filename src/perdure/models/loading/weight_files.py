"""A Hugging Face model's safetensors files: what they hold, and their pages in this process's memory."""

import ctypes
import json
import mmap
import sys
from contextlib import suppress
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

_DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}


def stored_dtype(name: str) -> torch.dtype | None:
    """The one dtype that all weights have. None if they have several, or are not in safetensors files."""
    kinds = set()
    for file in _files(name):
        with safe_open(file, "pt") as opened:
            kinds |= {opened.get_slice(key).get_dtype() for key in opened.keys()}  # noqa: SIM118 (not a dict)
    floats = [kind for kind in kinds if "F" in kind]
    return _DTYPES.get(floats[0]) if len(floats) == 1 else None


def _files(name: str) -> list[str]:
    from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

    with suppress(OSError):
        return [cached_file(name, SAFE_WEIGHTS_NAME)]
    with suppress(OSError):
        shards = json.loads(Path(cached_file(name, SAFE_WEIGHTS_INDEX_NAME)).read_bytes())["weight_map"].values()
        return [cached_file(name, shard) for shard in sorted(set(shards))]
    return []


class MappedFiles:
    """The safetensors files that are mapped into memory now.

    A page that has been read counts towards the process until its whole file is unmapped, so converting a model would
    seem to need room for the file too, and a cluster that limits resident memory would end the job.
    """

    def __init__(self) -> None:
        lines = Path("/proc/self/maps").read_bytes().splitlines() if sys.platform == "linux" else []
        # The hub's cache names its files by their hashes, in a folder "blobs".
        of_weights = (line for line in lines if line.endswith(b".safetensors") or b"/blobs/" in line)
        self._ranges = [range(*(int(end, 16) for end in line.split()[0].split(b"-"))) for line in of_weights]

    def release(self, tensor: Tensor) -> None:
        """Give back the pages of a tensor that is no longer needed, if it lies in such a file."""
        start = -(-tensor.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
        end = (tensor.data_ptr() + tensor.nbytes) // mmap.PAGESIZE * mmap.PAGESIZE
        if start < end and any(start in known and end - 1 in known for known in self._ranges):
            ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)
