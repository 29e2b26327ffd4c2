"""Hydra's config loader, with perdure's rules of precedence and with errors that name the nearest valid key."""

import operator
import pickle
import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any, cast

import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.core.utils import setup_globals
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from perdure.configuration import from_data, init_from, shipped, stream_defaults
from perdure.configuration.hydra_internals import ConfigLoaderImpl, composed_alone, get_overrides_dirname
from perdure.configuration.source import search_path
from perdure.configuration.user_settings import dotted_keys, keys_given
from perdure.settings.combinations import member_sections
from perdure.settings.moved import removal_notice
from perdure.settings.task_keys import OBJECTIVE_NAME
from perdure.settings.task_length import superseding
from perdure.system.errors import InputError, suggest

ROOT_CONFIG = "config"
_OVERLAYS = ("experiment", "preset", "sweep")  # groups whose files set keys of any section
#: The groups whose option fills the section of the same name, in the order of the root config's defaults list.
COMPONENT_GROUPS = tuple(group for group in shipped.groups() if group not in _OVERLAYS)

_Compositions = dict[tuple[str | None, tuple[str, ...], RunMode], bytes]  # pickled, which copies fastest
_OF_SHIPPED_FILES: _Compositions = {}


class UnknownKey(InputError):
    def __init__(self, message: str, key: str = "") -> None:
        super().__init__(message)
        self.key = key


class Loader(ConfigLoaderImpl):
    """Runs, the jobs of a sweep and `--cfg job` all compose through this, and so all see the same config."""

    def __init__(self, config_dir: str | None = None) -> None:
        setup_globals()
        OmegaConf.register_new_resolver("perdure.times", operator.mul, replace=True)
        OmegaConf.register_new_resolver("perdure.tuned", _tuned, replace=True)
        OmegaConf.register_new_resolver("perdure.tuned_fisher", _tuned_fisher, replace=True)
        OmegaConf.register_new_resolver("perdure.subfolder", _subfolder, replace=True)
        super().__init__(search_path(config_dir))
        # The user's own files may change, so what is composed from them lasts only as long as this loader.
        self._compositions = _OF_SHIPPED_FILES if config_dir is None else {}
        self._options: dict[str, dict[str, Any]] = {}

    def compose(self, overrides: list[str], looks_at_data: bool = True) -> DictConfig:
        """Settings that derive from a stored run's have what followed from its data, and so need not look."""
        return self.load_configuration(ROOT_CONFIG, overrides, RunMode.RUN, looks_at_data=looks_at_data)

    def load_configuration(
        self,
        config_name: str | None,
        overrides: list[str],
        run_mode: RunMode,
        from_shell: bool = True,
        validate_sweep_overrides: bool = True,
        looks_at_data: bool = True,
    ) -> DictConfig:
        parsed = parse_overrides(overrides, self)
        for override in parsed:
            if override.is_sweep_override() and run_mode == RunMode.RUN and validate_sweep_overrides:
                raise InputError(
                    f"{override.input_line} has several values. Add -m to run each, "
                    "or write [a,b] for a list or \"'a,b'\" for a text."
                )
        given = {override.key_or_group: override for override in parsed}
        self._check_options(parsed)
        single = {key: override.value() for key, override in given.items() if not override.is_sweep_override()}
        if run_mode == RunMode.MULTIRUN:
            # A sweep's own config is read only for `out` and Hydra's settings. Its jobs check the other keys.
            kept = [
                key for key in single if key == "out" or key.startswith("hydra") or self.repository.group_exists(key)
            ]
            return self._compose(config_name, [given[key].input_line or "" for key in kept], run_mode)
        inherited = init_from.inherited_settings(single, self.has_option)
        implied = [*inherited.overrides(), *self._implied_experiment(single, inherited.options)]
        of_the_data = from_data.DataDefaults()
        if looks_at_data and not inherited.options:
            of_the_data = self._defaults_of_the_data(config_name, implied, parsed)
        config = self._compose(config_name, [*implied, *of_the_data.overrides(), *overrides], run_mode)
        self._drop_foreign_keys(config, given, of_the_data.options)
        if "objective._target_" in given:  # a class in the place of objective=auto has none of its unset keys
            own = config.objective.items()
            config.objective = {key: value for key, value in own if value is not None or f"objective.{key}" in given}
        of_the_data.write_into(config)
        inherited.write_into(config)
        for key in superseding(given):
            OmegaConf.update(config, key, None)  # an experiment's own would silently beat the command line
        with open_dict(config.hydra.runtime):
            config.hydra.runtime.given = keys_given(parsed, self._own_overlays(config))
            config.hydra.runtime.notes = [note.replace("${", r"\${") for note in of_the_data.notes]
        return config

    def _defaults_of_the_data(
        self, config_name: str | None, implied: list[str], given: list[Override]
    ) -> from_data.DataDefaults:
        """The other components' keys are left out until then: `model.hidden` exists only once the model is `mlp`."""
        of_others = tuple(f"{group}." for group in COMPONENT_GROUPS if group not in ("benchmark", "stream"))
        lines = [one.input_line or "" for one in given if not one.key_or_group.startswith(of_others)]
        config = self._compose(config_name, [*implied, *lines], RunMode.RUN)
        own_files = self._own_overlays(config)
        chosen = [group for file in own_files for group in _groups_chosen_by(file)]
        keys = [*keys_given(given, own_files), *chosen]
        return stream_defaults.add_to(from_data.defaults_for(config, keys), config, keys)

    def _own_overlays(self, config: DictConfig) -> list[Any]:
        """The content of the chosen experiment, preset and sweep, where that is the user's own file."""
        chosen = {group: config.hydra.runtime.choices.get(group) for group in _OVERLAYS}
        own = [f"{group}/{name}" for group, name in chosen.items() if name and not shipped.has(group, name)]
        found = [self.repository.load_config(path) for path in own]
        return [OmegaConf.to_container(file.config) for file in found if file is not None]

    def _implied_experiment(self, values: Mapping[str, Any], inherited_options: Mapping[str, str]) -> list[str]:
        """The override for the experiment that fits the benchmark, unless one is given or inherited."""
        chosen = values.get("benchmark")
        if "experiment" in values or "experiment" in inherited_options:
            return []
        if chosen == "corpus" and "model" not in values and "model.name" in values:
            return ["experiment=continual_pretraining"]
        if values.get("model") == "moe" or (chosen == "corpus" and "model" not in values):
            return ["experiment=moe_growth"]  # a model from scratch shares no setting with a pretrained one
        if chosen is None:
            return []
        return [f"experiment={chosen if chosen in self.get_group_options('experiment') else 'none'}"]

    def _compose(self, config_name: str | None, overrides: list[str], run_mode: RunMode) -> DictConfig:
        try:
            return self._compose_with_cache(config_name, overrides, run_mode)
        except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError) as error:
            unknown = re.match(r"Could not override '(.+?)'\.\s+To append", str(error))
            if unknown and not isinstance(error, MissingConfigException):
                groups = [o for o in overrides if self.repository.group_exists(o.partition("=")[0].lstrip("+~"))]
                raise unknown_key(unknown[1], self._compose(config_name, groups, run_mode)) from None
            cause = str(error).split("Config search path")[0].strip()
            detail = f": {str(error.__cause__).splitlines()[0]}" if error.__cause__ else ""
            raise InputError(f"{cause}{detail}") from None

    def _compose_with_cache(self, config_name: str | None, lines: list[str], run_mode: RunMode) -> DictConfig:
        """What Hydra composes. It merges each choice of files once, and the values are set in a copy of that.

        Merging takes 0.2 s, which every job of a sweep would otherwise pay.
        """
        overrides = parse_overrides(lines)
        if any(override.key_or_group == "hydra.searchpath" for override in overrides):  # it may add any group
            return self._load_configuration_impl(config_name, lines, run_mode)
        of_the_job = [override for override in overrides if not override.is_hydra_override()]
        values = [override for override in of_the_job if not self.repository.group_exists(override.key_or_group)]
        choices = [line for line, override in zip(lines, overrides, strict=True) if override not in values]
        key = (config_name, tuple(choices), run_mode)
        if key not in self._compositions:
            self._compositions[key] = pickle.dumps(self._load_configuration_impl(config_name, choices, run_mode))
        config: DictConfig = pickle.loads(self._compositions[key])
        _name_objectives_in_sections(config)
        self._apply_overrides_to_config(values, config)
        hydra = config.hydra
        hydra.overrides.task = [override.input_line for override in of_the_job]
        hydra.job.override_dirname = get_overrides_dirname(of_the_job, **hydra.job.config.override_dirname)
        hydra.runtime.cwd = str(Path.cwd())
        return config

    def _check_options(self, overrides: list[Override]) -> None:
        for override in overrides:
            group = override.key_or_group
            if self.repository.group_exists(group) and not override.is_delete():
                values = override.sweep_string_iterator() if override.is_discrete_sweep() else [override.value()]
                for value in values:
                    if not (isinstance(value, str) and self.has_option(group, value)):
                        names = str(value).split("+") if group == "method" else ()
                        name = next((name for name in names if not self.has_option(group, name)), str(value))
                        raise InputError(
                            f"{group}={name} does not exist. {suggest(name, self.get_group_options(group))}"
                        )

    def has_option(self, group: str, option: str) -> bool:
        return self.repository.config_exists(f"{group}/{option}")

    def option(self, group: str, option: str) -> dict[str, Any]:
        """The section that an option's own YAML gives its group, as it is written there."""
        if (name := f"{group}/{option}") not in self._options:
            content: Any = OmegaConf.to_container(composed_alone(self, name))
            self._options[name] = content.get(group) or {}
        return self._options[name]

    def _drop_foreign_keys(self, config: DictConfig, given: Mapping[str, Override], implied: Collection[str]) -> None:
        """An experiment's `growth.patience` means nothing once the command line has said `growth=none`."""
        choices, is_continued = config.hydra.runtime.choices, config.get("init_from")
        for group in COMPONENT_GROUPS:
            by_a_preset = "preset" in given and group in init_from.OF_A_PRESET
            replaced = group in given or group in implied or by_a_preset or is_continued
            if not replaced or (option := choices.get(group)) is None or not OmegaConf.is_dict(config.get(group)):
                continue
            for key in set(config[group]) - self.option(group, option).keys():
                override = given.get(f"{group}.{key}")
                if override is None or not (override.is_add() or override.is_force_add()):
                    with open_dict(config):
                        if group == "method" and override is None:
                            _pass_to_members(config.method, key, given)
                        del config[group][key]
                    if override is not None:
                        raise unknown_key(f"{group}.{key}", config)


def _name_objectives_in_sections(config: DictConfig) -> None:
    """A task's `objective: dpo` becomes a section, as an override of one of its keys would replace the bare name."""
    for own in config.per_task.values() if OmegaConf.is_dict(config.get("per_task")) else ():
        if OmegaConf.is_dict(own) and isinstance(own.get("objective"), str):
            with open_dict(own):
                own.objective = {OBJECTIVE_NAME: own.objective}


def _groups_chosen_by(overlay: Mapping[str, Any]) -> list[str]:
    entries = (entry for entry in overlay.get("defaults", ()) if isinstance(entry, dict))
    return [key.rpartition("/")[2] for entry in entries for key in entry]


def _pass_to_members(method: DictConfig, key: str, given: Mapping[str, Override]) -> None:
    """An experiment's `method.every` reaches `ewc_pp` in a combination, as it would reach it alone."""
    values: Any = OmegaConf.to_container(method)
    for name, section in member_sections(values).items():
        if name and isinstance(section, dict) and key in section and f"method.{name}.{key}" not in given:
            method[name][key] = values[key]


def _subfolder(folder: str | None, name: str) -> str | None:
    """For a path inside a folder that may be unset, as `data_dir` may."""
    return None if folder is None else f"{folder}/{name}"


def _tuned(*names: str, _root_: DictConfig) -> Any:
    """The entry of the `tuned` table at `names`. One that is a table itself is by scenario, or else `other`."""
    entry = OmegaConf.select(_root_, ".".join(["tuned", *map(str, names)]), default=0)
    return entry.get(_root_.benchmark.scenario, entry.get("other")) if OmegaConf.is_dict(entry) else entry


def _tuned_fisher(method: str, space: str, curvature: str, *, _root_: DictConfig) -> Any:
    """The Fisher of the features is of another size altogether than that of the labels."""
    return _tuned("features" if curvature == "features" else method, space, _root_=_root_)


def parse_overrides(overrides: list[str], loader: ConfigLoaderImpl | None = None) -> list[Override]:
    """`loader` lists a group's options, for an override such as `method=glob(*)`."""
    return [replace(_parsed(line), config_loader=loader) for line in overrides]


@lru_cache(maxsize=4096)
def _parsed(line: str) -> Override:
    try:
        return OverridesParser.create().parse_overrides([line])[0]
    except HydraException:
        raise InputError(
            f"'{line}' is not of the form KEY=VALUE. A value with spaces, brackets, '=' or letters outside "
            "ASCII needs quotes that reach perdure: \"KEY='VALUE'\"."
        ) from None


def unknown_key(key: str, config: DictConfig) -> UnknownKey:
    if notice := removal_notice(key):
        return UnknownKey(notice, key)
    choices = config.hydra.runtime.choices
    keys = [*dotted_keys(cast(dict, OmegaConf.to_container(config))), *choices]
    section, _, name = key.rpartition(".")
    if key.startswith(("per_task.", "model.template_args.")):
        return UnknownKey(f"There is no config key '{key}' yet. Add it, with a + before its name.", key)
    siblings = [known for known in keys if section and known.rpartition(".")[0] == section]
    if section == "method" and "+" in choices[section]:
        siblings = [known for known in keys if known.startswith("method.")]
    if section in COMPONENT_GROUPS:
        hint = suggest(key, siblings) if siblings else "It has no settings."
        if len(owners := shipped.options_with(section, name)) == 1:
            hint = f"It is a key of {section}={owners[0]}. {hint}"
        return UnknownKey(f"There is no config key '{key}' with {section}={choices[section]}. {hint}", key)
    # A bare "lr" most likely means the key that ends in it.
    candidates = siblings or [known for known in keys if known.endswith(f".{key}") and "hydra" not in known] or keys
    return UnknownKey(f"There is no config key '{key}'. {suggest(key, candidates)}", key)
