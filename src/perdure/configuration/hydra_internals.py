"""All that perdure takes from Hydra's private modules. An upgrade of Hydra starts here."""

from hydra._internal.callbacks import Callbacks
from hydra._internal.config_loader_impl import ConfigLoaderImpl, get_overrides_dirname
from hydra._internal.config_search_path_impl import ConfigSearchPathImpl
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.hydra import Hydra
from hydra._internal.utils import get_args_parser

__all__ = [
    "Callbacks",
    "ConfigLoaderImpl",
    "ConfigSearchPathImpl",
    "FileConfigSource",
    "Hydra",
    "get_args_parser",
    "get_overrides_dirname",
]
