"""How much each entry of a module's update matters, from a stored Fisher."""

from collections.abc import Callable, Collection

from torch import Tensor

from perdure.fisher.covariance import Covariance
from perdure.lora.peft_format import Update
from perdure.merging.rules import Importance
from perdure.system.errors import InputError


def importance(
    keys: Collection[str], read: Callable[[str], Tensor], layer: str, update: Update, source: object
) -> Importance:
    """The product Fisher as it is, or diag(G) ⊗ diag(X) of a Kronecker one. `source` is for errors."""
    shape = (len(update.b), update.a.shape[1])

    def checked(tensor: Tensor, wanted: tuple[int, ...]) -> Tensor:
        if tensor.shape != wanted or not tensor.isfinite().all() or (tensor < 0).any():
            raise InputError(f"{source}: the Fisher of {layer} is damaged, or belongs to another adapter.")
        return tensor

    if f"{layer}/product" in keys:
        return checked(read(f"{layer}/product"), shape).__getitem__
    if all(f"{layer}/{side}_{part}" in keys for side in "gx" for part in ("root", "rest")):
        diagonals = []
        for side, width in zip("gx", shape, strict=True):
            root, rest = read(f"{layer}/{side}_root"), checked(read(f"{layer}/{side}_rest"), (width,))
            checked(root.abs(), (width, *root.shape[-1:]))
            diagonals.append(Covariance(root.double(), rest.double()).diagonal())
        return lambda rows: diagonals[0][rows, None] * diagonals[1]
    if f"{layer}.lora_A/diagonal" in keys:
        raise InputError(
            f"{source} has a Fisher of A and B, which says nothing of the entries of their product. "
            "Train with method.space=kronecker or product, or merge by another method."
        )
    raise InputError(f"{source} has no Fisher for {layer}. Merge by another method.")
