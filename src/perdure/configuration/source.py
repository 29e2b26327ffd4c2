"""The search path: Hydra's own configs, the user's `--config-dir`, then the shipped ones."""

import pickle
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

import yaml
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.object_type import ObjectType
from hydra.core.plugins import Plugins
from hydra.plugins.config_source import ConfigResult, ConfigSource
from omegaconf import OmegaConf

from perdure.configuration import shipped
from perdure.configuration.hydra_internals import (
    ConfigLoaderImpl,
    ConfigSearchPathImpl,
    FileConfigSource,
    composed_alone,
)
from perdure.settings.combinations import COMBINED, member_key
from perdure.system.errors import InputError


class ShippedSource(ConfigSource):
    """`conf/`, with `experiments/` and `sweeps/` appearing in it as the groups `experiment` and `sweep`.

    It also makes the options `method=a+b` from their members' files. So its path is the user's `--config-dir`, if any.
    """

    _parsed: ClassVar[dict[str, bytes]] = {}  # pickled, which copies fastest

    def __init__(self, provider: str, path: str) -> None:
        super().__init__(provider, path)
        self._files = FileConfigSource(provider, str(shipped.ROOT))

    @staticmethod
    def scheme() -> str:
        return "perdure"

    def _place(self, config_path: str) -> str:
        group, _, rest = config_path.partition("/")
        return f"{shipped.TOP_LEVEL[group].name}/{rest}" if group in shipped.TOP_LEVEL else f"conf/{config_path}"

    def available(self) -> bool:
        return True

    def load_config(self, config_path: str) -> ConfigResult:
        """Each file is parsed once, which halves the time of a composition."""
        if members := self._members(config_path):
            return self._combination(members)
        place = self._place(config_path)
        if place not in self._parsed:
            self._parsed[place] = pickle.dumps(self._files.load_config(place))
        return pickle.loads(self._parsed[place])

    def is_group(self, config_path: str) -> bool:
        return self._files.is_group(self._place(config_path))

    def is_config(self, config_path: str) -> bool:
        return self._files.is_config(self._place(config_path)) or bool(self._members(config_path))

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        names = self._files.list(self._place(config_path), results_filter)
        if not config_path and results_filter != ObjectType.CONFIG:
            names += shipped.TOP_LEVEL
        return sorted(name for name in names if not name.startswith("_"))

    def _members(self, config_path: str) -> Sequence[str]:
        """The methods that an option combines. Empty for any other option, or if one of them does not exist."""
        group, _, option = config_path.removesuffix(".yaml").partition("/")
        names = option.split("+") if group == "method" and "+" in option else []
        folders = [shipped.CONF, Path(self.path)] if self.path else [shipped.CONF]
        exist = all(any((folder / group / f"{name}.yaml").is_file() for folder in folders) for name in names)
        return names if exist else []

    def _combination(self, names: Sequence[str]) -> ConfigResult:
        if len(set(names)) < len(names):
            raise InputError(f"method={'+'.join(names)} names a method twice.")
        loader = ConfigLoaderImpl(search_path(self.path or None))
        combined = OmegaConf.create({"method": {"_target_": COMBINED}})
        for name in names:
            text = OmegaConf.to_yaml(composed_alone(loader, f"method/{name}"))
            content = yaml.safe_load(text.replace("${method.", f"${{{member_key(name)}."))
            combined.merge_with(content | {"method": {name: content["method"]}})
        return ConfigResult(self.provider, f"{self.scheme()}://{self.path}", combined, {"package": "_global_"})


def search_path(config_dir: str | None) -> ConfigSearchPath:
    """Built for each app, not by a search-path plugin, which would put our groups into every Hydra app there is."""
    Plugins.instance().register(ShippedSource)
    folder = None if config_dir is None else Path(config_dir).absolute()
    path = ConfigSearchPathImpl()
    path.append("hydra", "pkg://hydra.conf")
    path.append("perdure", f"perdure://{folder or ''}")
    if folder:
        _check_own_folder(folder)
        path.append("command-line", f"file://{folder}")
    path.append("schema", "structured://")
    return path


def _check_own_folder(folder: Path) -> None:
    """Of two files with one name, Hydra would silently use the shipped one. Nor should a name mean two things."""
    if not folder.is_dir():
        raise InputError(f"--config-dir {folder} is not a folder.")
    source = ShippedSource("perdure", f"perdure://{folder}")
    for file in sorted(folder.glob("*/*.yaml")):
        if source.is_config(file.relative_to(folder).as_posix()):
            raise InputError(f"{file} has the name of the shipped option {file.parent.name}={file.stem}. Rename it.")
