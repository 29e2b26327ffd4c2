"""All that perdure takes from Hydra's private modules. An upgrade of Hydra starts here."""

from hydra._internal.callbacks import Callbacks
from hydra._internal.config_loader_impl import ConfigLoaderImpl, get_overrides_dirname
from hydra._internal.config_repository import CachingConfigRepository
from hydra._internal.config_search_path_impl import ConfigSearchPathImpl
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.defaults_list import create_defaults_list
from hydra._internal.hydra import Hydra
from hydra._internal.utils import get_args_parser
from omegaconf import DictConfig

__all__ = [
    "Callbacks",
    "ConfigLoaderImpl",
    "ConfigSearchPathImpl",
    "FileConfigSource",
    "Hydra",
    "composed_alone",
    "get_args_parser",
    "get_overrides_dirname",
]


def composed_alone(loader: ConfigLoaderImpl, name: str) -> DictConfig:
    """One option's file with those that it extends. Leaving out Hydra's own config saves nine tenths of the time."""
    files = CachingConfigRepository(loader.repository)
    listed = create_defaults_list(files, name, [], prepend_hydra=False, skip_missing=False)
    return loader._compose_config_from_defaults_list(listed.defaults, files)
