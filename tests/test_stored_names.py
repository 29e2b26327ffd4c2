"""A released folder names classes by the modules that they then had, in its config and in a user's pickles."""

import importlib
from pathlib import Path

import pytest
from lightning.pytorch import Callback

import perdure
from perdure.models import pickling
from perdure.online import OnlineLearner
from perdure.settings.moved import current_path
from perdure.system.errors import imported
from support import QUICK, interrupt

#: What a user could import from a public module, by the module that defined it in the release of format 2.
PUBLIC = {
    "perdure": {"errors": "InputError Interrupted RunError"},
    "perdure.callbacks": {
        "fisher.signals": "Likelihoods",
        "plugins.combined": "Combined",
        "runs.fit_task": "fit_task",
        "training.guard_callback": "Guard",
        "training.learner": "Learner",
    },
    "perdure.extending": {
        "adapters.base": "Adapter",
        "errors": "check_choice check_range",
        "fisher.signals": "evaluation_mode",
        "fisher.statistics": "add_statistics pad_to",
        "growth.change": "Change",
        "heads.base": "Head",
        "lora.layer": "is_adaptable is_transposed",
        "merging.rules": "MergeRule",
        "merging.weights": "merge_weights",
        "models.network": "head_parameters",
        "plugins.inputs": "measure_inputs",
        "plugins.method": "Method Need",
        "plugins.penalty": "QuadraticPenalty measure_fisher",
        "training.context": "Context TaskInfo",
        "training.replay": "Rehearsal ReplayBuffer",
        "training.settings": "ReplaySettings",
        "training.unlabelled": "UnlabelledText",
        "warning_log": "warn",
    },
}
#: The other paths that no file under tests/stored has, as that release wrote them.
TARGETS = [
    "perdure.models.hf_pooled.also_for_a_single_value",
    "perdure.plugins.combined.Combined",
    "perdure.runs.callback_objects.stored_callback",
    "perdure.sweeps.on_ray.RayLauncher",
    "perdure.sweeps.on_slurm.SlurmLauncher",
    "perdure.sweeps.tpe.TPE",
]


class Idle(Callback):
    pass


@pytest.mark.parametrize("public", PUBLIC)
def test_a_pickle_finds_the_public_names(public):
    for module, names in PUBLIC[public].items():
        for name in names.split():
            found = pickling.loads(f"cperdure.{module}\n{name}\n.".encode())
            assert found is getattr(importlib.import_module(public), name)


@pytest.mark.parametrize("target", TARGETS)
def test_a_target_is_found(target):
    assert callable(imported("_target_", current_path(target)))


def test_every_path_of_format_3_is_found():
    """The file has every `_target_` of that release's configs, and where it defined each public class and function."""
    for path in (Path(__file__).parent / "stored/format3-paths.txt").read_text().split():
        module, _, name = path.rpartition(".")
        assert pickling.loads(f"c{module}\n{name}\n.".encode()) is imported("_target_", current_path(path))


def as_released(run):
    config = Path(run, "config.yaml")
    text = config.read_text()
    for target in TARGETS:
        text = text.replace(current_path(target), target)
    config.write_text(text)


def test_a_combination_is_resumed_continued_and_adapted_with_its_state():
    settings = [*QUICK, "method=ewc_pp+replay", "train.steps_per_task=3"]
    whole = perdure.run([*settings, "benchmark.n_tasks=3"])
    interrupt([*settings, "out=old"], step=4)
    as_released("old")
    perdure.resume("old")
    as_released("old")
    continued = perdure.run(["init_from=old", "benchmark.n_tasks=3"])
    assert (continued["matrix"][-1], continued["warnings"]) == (whole["matrix"][-1], [])
    assert OnlineLearner("old").learn({"x": [0.0] * 64, "label": "1", "quality": 1})


def test_a_stored_callback_needs_trust_and_is_found():
    perdure.run([*QUICK, "train.steps_per_task=2", "out=old"], callbacks=[Idle()])
    as_released("old")
    Path("old/result.json").unlink()
    with pytest.raises(perdure.InputError, match="add --trust"):
        perdure.resume("old")
    assert perdure.resume("old", trust=True)["status"] == "finished"
