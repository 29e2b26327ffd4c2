"""`model=`: the user's own module."""

import copy
import importlib
import json
import os
import signal
import sys
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn
from torch.utils.data import TensorDataset

import perdure
from own_objects import SHORT, groups, tensor_tasks
from perdure.models import storing
from perdure.models.module import OwnModule
from perdure.models.network import DataShape
from perdure.runs.loop import TaskLoop
from perdure.storage.objects import store
from pretend_gpu import pretend_gpu
from support import assert_close, assert_same_run, checkpoint, perdure_says

SEEN = []


class Recording(nn.Linear):
    def forward(self, x):
        SEEN.append(x.clone())
        return super().forward(x.mul_(2).flatten(1).float())


def convolutional():
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 4, 3), nn.ReLU(inplace=True), nn.Flatten(), nn.Linear(24, 8), nn.BatchNorm1d(8)]
    return nn.Sequential(*layers, nn.Dropout(0.1), nn.Linear(8, 2), nn.LogSoftmax(1))


def stored(module):
    return store(Path("stored").absolute(), lambda folder: storing.write_module(module, folder))


def built(module, classifier="auto"):
    shape = DataShape("numbers", 4, tensors={"shape": [4], "dtype": "float32", "classes": [2]})
    return OwnModule(str(stored(module)), classifier, trust_remote_code=True).build(shape)


@pytest.mark.parametrize("adapter", ["lora", "none"])
def test_a_classifier_resumes_loads_and_is_scored_again_and_the_original_is_untouched(adapter, monkeypatch, capsys):
    module, tasks, settings = convolutional(), tensor_tasks(3, 4, 5), [*SHORT, f"adapter={adapter}"]
    module[0].bias.requires_grad_(False)
    before, layout = copy.deepcopy(module.state_dict()), repr(module)
    whole = perdure.run([*settings, "out=whole"], tasks=tasks, model=module)
    assert "layer '6' looks like a classifier" in whole["warnings"][0]
    assert_close(module.state_dict(), before)
    assert repr(module) == layout and module.training and module[0].weight.requires_grad
    trained = checkpoint("whole")["weights"]
    assert ("backbone.0.lora_B" if adapter == "lora" else "backbone.0.weight") in trained
    assert "backbone.0.bias" not in trained

    def stop(loop, context, after_step=TaskLoop.after_step):
        if loop.recorder.record.step == 6:
            signal.raise_signal(signal.SIGTERM)
        after_step(loop, context)

    with monkeypatch.context() as patch, pytest.raises(perdure.Interrupted):
        patch.setattr(TaskLoop, "after_step", stop)
        perdure.run([*settings, "out=stopped"], tasks=tasks, model=module)
    for use in (perdure.resume, perdure.load):
        with pytest.raises(perdure.InputError, match="--trust"):
            use("stopped")
    assert_same_run(perdure.resume("stopped", trust=True)["folder"], "whole")
    assert json.loads(perdure_says(capsys, "evaluate", "whole", "--trust", "--json"))["scores"] == whole["matrix"][1]
    with pytest.raises(perdure.InputError, match=r"has the shape \[4, 5, 3\]"):
        perdure.load("whole", trust=True).predict([torch.zeros(4, 5, 3)], "a")


def test_it_trains_on_a_gpu_as_on_the_cpu():
    given = {"tasks": tensor_tasks(3, 4, 5), "model": convolutional()}
    perdure.run([*SHORT, "benchmark.n_tasks=1", "out=cpu"], **given)
    with pretend_gpu():
        perdure.run([*SHORT, "benchmark.n_tasks=1", "out=gpu"], **given)
    assert_close(checkpoint("gpu")["weights"], checkpoint("cpu")["weights"], 1e-5)


def test_tensors_reach_it_unchanged():
    x = torch.randint(256, (12, 2, 3), dtype=torch.uint8)
    rows = TensorDataset(x, torch.arange(12) % 2)
    SEEN.clear()
    perdure.run([*SHORT, "adapter=none"], tasks={"a": {"train": rows, "test": rows}}, model=Recording(6, 5))
    batches = [batch for batch in SEEN if batch.any()]  # less the zeros that find its width
    assert {(batch.dtype, batch.shape[1:]) for batch in batches} == {(torch.uint8, (2, 3))}
    assert {row.numpy().tobytes() for batch in batches for row in batch} == {row.numpy().tobytes() for row in x}


def test_the_heads_replace_a_classifier_and_read_any_other_output():
    body, x = nn.Sequential(nn.Linear(4, 7), nn.ReLU()), torch.randn(3, 4)
    for end in ([], [nn.Linear(7, 2)], [nn.Linear(7, 2), nn.Softmax(1)]):
        assert built(nn.Sequential(body, *end)).features({"x": x}).equal(body(x))
    embedder = nn.Sequential(body, nn.Linear(7, 5))
    assert (built(embedder).width, built(embedder, "1").width) == (5, 7)
    assert built(nn.Sequential(body, nn.Linear(7, 2)), "none").width == 2
    with pytest.raises(perdure.InputError, match="not a linear layer"):
        built(embedder, "fc")
    with pytest.raises(perdure.InputError, match=r"cannot be run on .* \[2, 4\]"):
        built(nn.Linear(5, 3))


def test_runs_pool_only_with_the_same_code_and_weights():
    def module(scale, seed=0):
        class Scaled(nn.Linear):
            def forward(self, x):
                return scale * super().forward(x)

        torch.manual_seed(seed)
        return Scaled(4, 5)

    used = module(2)
    used(torch.ones(4)).sum().backward()
    names = [stored(one).name for one in (module(2), used.eval(), module(3), module(2, seed=1))]
    assert names[0] == names[1] and len(set(names)) == 3
    for seed, (out, scale) in enumerate([("runs/a", 2), ("runs/far/b", 2), ("runs/c", 3)]):
        perdure.run([*SHORT, f"seed={seed}", f"out={out}", "adapter=none"], tasks=tensor_tasks(), model=module(scale))
    assert groups("runs") == [["a", "b"], ["c"]]


def test_an_edit_to_imported_code_is_noticed(monkeypatch):
    def define(function):
        Path("own_net.py").write_text(
            f"import torch\ndef bend(x):\n    return {function}\n"
            "class Net(torch.nn.Linear):\n    def forward(self, x):\n        return bend(super().forward(x))\n"
        )
        importlib.invalidate_caches()
        sys.modules.pop("own_net", None)
        torch.manual_seed(0)
        return stored(importlib.import_module("own_net").Net(4, 5))

    monkeypatch.syspath_prepend(Path.cwd())
    first = define("x.relu()")
    assert define("x.relu()  # a comment") == first != define("x.sigmoid()")
    with pytest.raises(perdure.InputError, match="Net has changed"):
        storing.pickling.read(first, "")


def test_a_transformers_model_trains_as_it_does_from_its_folder(on_text, tiny_bert):
    model, settings = transformers.AutoModel.from_pretrained(tiny_bert), [*on_text[:2], *SHORT]
    config = model.config.to_dict()
    named = perdure.run([*settings, on_text[2]])
    given = perdure.run(settings, model=model)
    weights = [checkpoint(run["folder"])["weights"] for run in (named, given)]
    assert_close(*weights)
    assert model.config.to_dict() == config
    with pytest.raises(perdure.InputError, match=r"model=\(model, tokenizer\)"):
        perdure.run(settings, model=transformers.BertModel(transformers.BertConfig(**config | {"_name_or_path": ""})))
    model.encoder.layer[0].intermediate.intermediate_act_fn = nn.Tanh()
    with pytest.raises(perdure.InputError, match="does not describe"):
        perdure.run(settings, model=model)
    with pytest.raises(perdure.InputError, match="these tasks hold text"):
        perdure.run(settings, model=nn.Linear(4, 4))


@pytest.mark.parametrize("umask", [0o027, 0o002])
def test_stored_objects_and_exports_can_be_read_by_whom_the_umask_allows(umask, on_text, tiny_bert, capsys):
    before = os.umask(umask)
    try:
        perdure.run([*SHORT, "out=study/tensors"], tasks=tensor_tasks(3, 4, 5), model=convolutional())
        perdure.run([*on_text[:2], *SHORT, "out=study/text"], model=transformers.AutoModel.from_pretrained(tiny_bert))
        perdure_says(capsys, "export", "study/text", "--out", "study/merged", "--merged")
    finally:
        os.umask(before)
    weights = list(Path("study").rglob("*.safetensors"))
    assert {path.parts[1] for path in weights} == {"tensors", "text", "merged", "perdure-objects"}
    assert [path for path in weights if path.stat().st_mode & 0o777 != 0o666 & ~umask] == []
