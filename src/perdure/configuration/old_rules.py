"""Only a stored run, and what continues or repeats it, may read data by an earlier release's rules."""

from collections.abc import Mapping, Sequence
from typing import Any

from perdure.configuration.init_from import earlier_settings
from perdure.settings.rules import RULES_VERSION
from perdure.system.errors import InputError


def refuse_old_rules(settings: Mapping[str, Any], stored: Sequence[Mapping[str, Any]] = ()) -> None:
    """Raise InputError if a new run's `settings` have a `rules_version` that they did not get from a stored run.

    `stored` holds the settings of the runs that it repeats or joins. The run that `init_from` names counts too, but
    its rules for data hold only for the data that it read.
    """
    sections = [(group, settings.get(group)) for group in ("benchmark", "model")]
    inherited = {(group, _version(run.get(group))) for run in stored for group in ("benchmark", "model")}
    if settings.get("init_from") is None:
        sections += [("benchmark", section) for section in settings.get("earlier") or ()]
    elif any(_version(section) != RULES_VERSION for _, section in sections) and not stored:
        earlier = earlier_settings(settings["init_from"])
        inherited.add(("model", _version(earlier["model"])))
        if all(earlier["benchmark"].get(key) == settings["benchmark"].get(key) for key in ("_target_", "path")):
            inherited.add(("benchmark", _version(earlier["benchmark"])))
    for group, section in sections:
        if (version := _version(section)) != RULES_VERSION and (group, version) not in inherited:
            raise InputError(
                f"{group}.rules_version={version} cannot be chosen: a new run has version {RULES_VERSION}, as earlier "
                "rules read some data wrongly. Remove that key. To repeat a stored run by its own rules, use "
                "`perdure rerun`."
            )


def _version(section: Any) -> int | str:
    version = section.get("rules_version", RULES_VERSION) if isinstance(section, Mapping) else RULES_VERSION
    return version if isinstance(version, int) else repr(version)
