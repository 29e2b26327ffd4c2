"""Imported by the tests' fork server, which then does once what every `Command` and every job would do again."""

from importlib import import_module

from hydra.types import RunMode

from perdure.building.config import parse
from perdure.configuration.loader import ROOT_CONFIG, Loader
from perdure.configuration.settings import resolve

for name in ("bert", "llama", "vit"):
    import_module(f"transformers.models.{name}.modeling_{name}")
for name in ("plotly", "torch.profiler", "transformers.models.auto.image_processing_auto"):
    import_module(name)

for choices in ([], ["benchmark=files", "benchmark.path=tasks"]):
    parse(resolve(Loader().compose(choices)))
Loader().load_configuration(ROOT_CONFIG, [], RunMode.MULTIRUN)
