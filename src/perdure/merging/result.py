"""What a merge reports. No torch, as `perdure.merge` names this type."""

from typing import TypedDict


class MergeResult(TypedDict):
    folder: str
    ranks: dict[str, int]  # of each module
    relative_error: float | None  # what truncation cost over all modules; None for an exact merge
    errors: dict[str, float | None]  # and in each truncated one
