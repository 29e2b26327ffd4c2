"""The configs of many jobs from few compositions, as Hydra takes a quarter of a second for each."""

from collections.abc import Hashable, Mapping
from functools import cache
from typing import Any

from omegaconf import DictConfig, OmegaConf

from perdure.configuration.loader import Loader, UnknownKey, parse_overrides

Composed = tuple[DictConfig, dict[str, UnknownKey]]  # with the keys that were left out, as the config lacks them


class Composer:
    """Jobs that choose the same files share one config, in which only their values are replaced.

    So a config that it returns is valid until the next call, and interpolations in it must stay unresolved.
    """

    def __init__(self, loader: Loader, fixed: Mapping[str, str]) -> None:
        """`fixed` has the override that all jobs have, by its key."""
        self._loader, self._fixed = loader, dict(fixed)
        self._is_group = cache(loader.repository.group_exists)
        self._reusable: dict[Hashable, Composed] = {}

    def compose(self, point: Mapping[str, str]) -> Composed:
        """`point` has a job's own values, as they are written in an override."""
        lines = self._fixed | {key.lstrip("+"): f"{key}={text}" for key, text in point.items()}
        values = {key: _value(text) for key, text in point.items() if self._is_replaceable(key, text, lines)}
        # Whether a list is accepted depends on what the files have at its key, so lists are composed once too.
        shape = tuple((key, isinstance(values[key], list) if key in values else text) for key, text in point.items())
        if shape not in self._reusable:
            composed = self._compose_in_full(lines)
            if not _reads_hydras_own_values(composed[0]):
                self._reusable[shape] = composed
            return composed
        config, missing = self._reusable[shape]
        for key, value in values.items():
            if key.lstrip("+") not in missing:
                OmegaConf.update(config, key.lstrip("+"), value, merge=False)
        OmegaConf.clear_cache(config)  # of resolvers such as `now`
        return config, missing

    def _is_replaceable(self, spelled: str, text: str, lines: Mapping[str, str]) -> bool:
        """Not if the value chooses files, is merged with what they hold, or meets another override's."""
        key = spelled.lstrip("+")
        if key == "init_from" or "@" in key or self._is_group(key) or isinstance(_value(text), dict):
            return False
        nested = (other for other in lines if other.startswith(f"{key}.") or key.startswith(f"{other}."))
        return all(self._is_group(other) for other in nested)

    def _compose_in_full(self, lines: Mapping[str, str]) -> Composed:
        missing: dict[str, UnknownKey] = {}
        while True:
            try:
                return self._loader.compose([line for key, line in lines.items() if key not in missing]), missing
            except UnknownKey as error:
                if error.key in missing or error.key not in lines:
                    raise
                missing[error.key] = error


@cache
def _value(text: str) -> Any:
    return parse_overrides([f"key={text}"])[0].value()


def _reads_hydras_own_values(config: DictConfig) -> bool:
    """Those, such as `${hydra:job.override_dirname}`, describe the overrides that it was composed with."""
    values: Any = OmegaConf.to_container(config)
    text = str({key: value for key, value in values.items() if key != "hydra"})
    return "hydra:" in text or "hydra." in text
