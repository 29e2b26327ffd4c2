"""A stored run has the values that it chose for its `auto` keys. A run that is derived from it chooses again."""

from collections.abc import Mapping
from typing import Any

_LINEAR_HEAD = "perdure.heads.base.LinearHead"  # the class in conf/head/auto.yaml


def with_auto_restored(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings as they were before the run chose. So another method gets the head that suits it."""
    restored, notes = dict(settings), dict(settings.get("user_settings", {}))
    automatic = notes.pop("automatic", ())
    if "head" in automatic:
        if settings["choices"]["head"] == "lda":
            restored["head"] = {"_target_": _LINEAR_HEAD, "align": False, "drift": settings["head"]["drift"]}
        restored["choices"] = {**settings["choices"], "head": "auto"}
    if "benchmark.train_logits" in automatic:
        restored["benchmark"] = {**settings["benchmark"], "train_logits": "auto"}
    return restored | ({"user_settings": notes} if automatic else {})
