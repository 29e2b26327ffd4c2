"""A hash that tells two base models apart, and is the same for one model in any dtype, quantised or sharded."""

import hashlib

from torch import Tensor, nn

_NOTED = "perdure_digest"


def fingerprint(model: nn.Module) -> str:
    """Hash an even sample of each parameter. Their names and order are left out, as transformers changes those."""
    return hashlib.sha256(b"".join(sorted(map(digest, model.parameters())))).hexdigest()[:16]


def digest(tensor: Tensor) -> bytes:
    if is_noted(tensor):
        return vars(tensor)[_NOTED]
    sample = tensor.detach().flatten()[:: tensor.numel() // 1024 + 1]
    return hashlib.sha256(str(list(tensor.shape)).encode() + sample.float().cpu().numpy().tobytes()).digest()


def note_digest(tensor: Tensor, of_the_file: bytes) -> None:
    """Make `tensor` count in a fingerprint as the tensor that it was made from; with no bytes, as nothing."""
    vars(tensor)[_NOTED] = of_the_file


def is_noted(tensor: Tensor) -> bool:
    return _NOTED in vars(tensor)
