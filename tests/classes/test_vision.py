"""Convolutional backbones, augmentation and worker processes."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
import transformers
from PIL import Image

import perdure
from perdure.benchmarks.files import TaskFiles
from perdure.data import augmentation
from perdure.data.prefetching import prefetched
from perdure.lora import lora_layers
from perdure.models.hf.model import HuggingFace
from perdure.models.network import DataShape
from support import assert_close, assert_same_run, events, perdure_says, wait_for

pytestmark = pytest.mark.usefixtures("no_report")


@pytest.mark.parametrize("model", ["resnet", "convnext", "regnet", "mobilenet_v2", "efficientnet"])
@pytest.mark.sampled(2)
def test_a_convolutional_backbone_needs_no_settings(model, on_pictures, tiny, capsys):
    settings = [f"model.name={tiny(model)}", "head=lda", "method.curvature=features", "train.steps_per_task=3"]
    found = perdure.run([*on_pictures, *settings, "benchmark.max_train_rows=20", "out=run"])
    assert any(layer.kernel for layer in lora_layers(perdure.load("run")).values())
    assert events("run", "step")[-1]["penalty"] > 0 and not found["warnings"]
    assert json.loads(perdure_says(capsys, "evaluate", "run", "--json"))["scores"] == found["matrix"][-1]


def test_an_adapter_on_convolutions_exports_and_merges(on_pictures, tiny, capsys):
    import peft

    perdure.run([*on_pictures, f"model.name={tiny('resnet')}", "out=run"])
    x, ours = torch.randn(2, 3, 8, 8), perdure.load("run").backbone
    last = max(Path("run/adapters").iterdir())
    perdure_says(capsys, "export", "run", "--out", "adapter")
    perdure_says(capsys, "export", "run", "--out", "whole", "--merged", "--features")
    perdure_says(capsys, "merge", last, "--method", "task_arithmetic", "--weights", "1", "--out", "merge")
    models = [
        peft.PeftModel.from_pretrained(transformers.AutoModel.from_pretrained(tiny("resnet")), place)
        for place in ("adapter", "merge")
    ]
    for model in (*models, transformers.AutoModel.from_pretrained("whole")):
        assert_close(model.eval()(x).last_hidden_state.detach(), ours(x).last_hidden_state.detach(), 1e-4)


@pytest.mark.parametrize("model", ["vit", "clip", "siglip"])
def test_cls_pooling_is_the_class_token_or_the_towers_own(model, tiny):
    x, theirs = torch.randn(2, 3, 8, 8), transformers.AutoModel.from_pretrained(tiny(model))
    expected = theirs(x).last_hidden_state[:, 0] if model == "vit" else theirs.vision_model(x).pooler_output
    network = HuggingFace(str(tiny(model)), pooling="cls").build(DataShape("images"))
    assert_close(network.features({"pixel_values": x}), expected, 1e-6)


def test_crop_flip_shifts_by_up_to_an_eighth_and_mirrors_half():
    image, steps, seen = np.arange(1, 65, dtype=np.uint8).reshape(8, 8), augmentation.parse("crop_flip"), set()
    padded = np.pad(image, 1)
    crops = [padded[top : top + 8, left : left + 8] for top in range(3) for left in range(3)]
    for seed in range(200):
        seen.add(augmentation.apply(steps, image, np.random.default_rng(seed)).tobytes())
    assert seen == {variant.tobytes() for crop in crops for variant in (crop, crop[:, ::-1])}


@pytest.mark.parametrize("transform", ["resized_crop:0.05", "rotate", "jitter", "crop:0.5"])
@pytest.mark.parametrize("shape", [(9, 14), (14, 9, 3)])
def test_a_transform_changes_an_image_and_keeps_its_shape(transform, shape):
    image = np.random.default_rng(0).integers(0, 255, shape, np.uint8)
    changed = [augmentation.apply(augmentation.parse([transform]), image, np.random.default_rng(n)) for n in range(20)]
    assert {one.shape for one in changed} == {shape} and len({one.tobytes() for one in changed}) > 10


@pytest.mark.parametrize("setting", ["mixup", ["flip:2"], ["crop:much"], [{"crop": 1}], 3])
def test_a_bad_transform_is_refused(setting):
    with pytest.raises(perdure.InputError, match=r"benchmark\.augment"):
        augmentation.parse(setting)


def test_a_rows_changes_depend_on_the_row_and_the_step_alone_and_only_in_training(pictures, tiny):
    (task,) = TaskFiles(path=str(pictures), augment=["rotate"]).tasks(None)
    network = HuggingFace(str(tiny("vit"))).build(DataShape("images"))
    train, test = task.train.encode(network), task.test.encode(network)

    def row_five(rows, others):
        return rows.inputs(np.array([*others, 5]))["pixel_values"][-1]

    assert row_five(train.augmented(1), []).equal(row_five(train.augmented(1), [7, 2]))
    assert not row_five(train.augmented(1), []).equal(row_five(train.augmented(2), []))
    assert not row_five(train.augmented(1), []).equal(row_five(train, []))
    assert test.augmented(1) is test


def test_workers_are_other_processes_and_change_no_number(on_pictures):
    assert os.getpid() not in list(prefetched(lambda _: os.getpid(), 4, workers=2))
    settings = [*on_pictures, "method=joint", "head=lda", "benchmark.augment=crop_flip", "train.eval_batch_size=20"]
    perdure.run([*settings, "out=alone"])
    perdure.run([*settings, "trainer.workers=2", "out=helped"])
    assert_same_run("helped", "alone")


def test_a_worker_outlives_a_schedulers_signal_but_not_its_parents():
    batches = prefetched(lambda _: os.getpid(), 9, workers=1)
    worker = psutil.Process(next(batches))
    subprocess.run(["sh", "-c", f"kill -TERM {worker.pid}; kill -INT {worker.pid}"], check=True)
    assert [next(batches) for _ in range(5)] == [worker.pid] * 5
    # A second SIGTERM is lost while the first is still pending.
    wait_for(lambda: f"ShdPnd:\t{0:016}" in Path(f"/proc/{worker.pid}/status").read_text(), seconds=30)
    worker.terminate()
    wait_for(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE, seconds=30)


@pytest.mark.parametrize(("name", "size"), [("test_resnet", 32), ("test_vit", 32)])
def test_timm(name, size, on_pictures, pictures, capsys):
    timm = pytest.importorskip("timm", reason="needs timm and torchvision: run `make test-timm`")
    theirs = timm.create_model(name).eval()
    timm.models._hub.save_for_hf(theirs, "model", safe_serialization=True)
    found = perdure.run([*on_pictures, "model.name=model", f"model.image_size={size}", "head=lda", "out=run"])
    assert events("run", "step")[-1]["penalty"] > 0
    assert json.loads(perdure_says(capsys, "evaluate", "run", "--json"))["scores"] == found["matrix"][-1]
    image, untrained = Image.open(pictures / "test/c0/0.png"), HuggingFace("model").build(DataShape("images")).eval()
    x = timm.data.create_transform(**timm.data.resolve_model_data_config(theirs))(image)[None]
    expected = theirs.forward_head(theirs.forward_features(x), pre_logits=True)
    assert_close(untrained.features(untrained.image_inputs([np.asarray(image)])), expected, 1e-5)
    perdure_says(capsys, "export", "run", "--merged", "--features", "--out", "whole")
    trained = perdure.load("run").network
    x = trained.image_inputs([np.asarray(image)])
    assert x["pixel_values"].shape[-1] == size
    assert_close(transformers.AutoModel.from_pretrained("whole")(**x).pooler_output, trained.features(x), 1e-4)
