"""Frozen features are computed once, and never taken for those of another backbone."""

import threading

import numpy as np
import pytest
import transformers
from transformers.models.auto.image_processing_auto import AutoImageProcessor

import perdure
from perdure.data import array_cache
from perdure.models.hf.pooled import PooledNetwork
from support import assert_close, assert_same_run, checkpoint

pytestmark = pytest.mark.usefixtures("no_report")
ROWS = 125 + 20 + 75
CHECKS = 5  # single rows, by which a run finds the width, proves the model and names its features


@pytest.fixture
def computed(monkeypatch, tmp_path):
    """Gives how many rows a run sends through its backbone, with a cache that starts empty."""
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("perdure.data.cache.MANY_IMAGES", 0)
    monkeypatch.setattr("perdure.data.cache.LARGE_BYTES", 0)
    counts, output = [], PooledNetwork._output

    def counting(self, inputs):
        rows = next(iter(inputs.values()))
        counts.append(0 if rows.is_meta else len(rows))  # the estimate of memory sends shapes alone
        return output(self, inputs)

    def run(*settings):
        counts.clear()
        perdure.run([*settings, "method=frozen"])
        return sum(counts)

    monkeypatch.setattr(PooledNetwork, "_output", counting)
    return run


def test_other_heads_orders_and_seeds_compute_nothing(computed, on_pictures):
    assert ROWS <= computed(*on_pictures, "head=lda", "out=made") <= ROWS + CHECKS
    assert computed(*on_pictures, "head=lda", "out=found") <= CHECKS
    assert_same_run("found", "made")
    assert (
        computed(*on_pictures, "head=cosine", "benchmark.class_order=1993", "benchmark.n_tasks=5", "seed=1") <= CHECKS
    )


def test_another_backbone_or_preprocessing_computes_its_own(computed, on_pictures, tiny):
    model = transformers.ViTModel.from_pretrained(tiny("vit"))
    AutoImageProcessor.from_pretrained(tiny("vit")).save_pretrained("copy")
    model.save_pretrained("copy")
    settings = [*on_pictures, "head=ncm", "model.name=copy", "benchmark.n_tasks=1"]
    computed(*settings)
    for change in ("model.pooling=cls", "model.image_size=12", "benchmark.pad=1", "trainer.precision=bf16-mixed"):
        assert computed(*settings, change) >= ROWS
    model.embeddings.patch_embeddings.projection.weight.data.view(-1)[1] += 1e-3  # which the base's fingerprint skips
    model.save_pretrained("copy")
    assert computed(*settings) >= ROWS


def test_texts_of_any_length_get_their_own_features(computed, on_text):
    settings = [*on_text, "head=lda", "train.eval_batch_size=8"]
    computed(*settings, "out=kept")
    computed(*settings, "train.cache_prefix=false", "out=plain")
    assert_close(checkpoint("kept")["head_sums"], checkpoint("plain")["head_sums"], 1e-3)


def test_two_jobs_divide_the_work(monkeypatch, tmp_path):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path)
    both_at_work, done, found = threading.Barrier(2, timeout=60), [], []

    def compute(number):
        both_at_work.wait()
        done.append(number)
        return {"x": np.array([number])}

    entries = [([bytes([number])], lambda number=number: compute(number)) for number in range(2)]
    jobs = [threading.Thread(target=lambda: found.append(array_cache.shared("test", entries))) for _ in range(2)]
    for act in (threading.Thread.start, threading.Thread.join):
        list(map(act, jobs))
    assert sorted(done) == [0, 1] and [[int(a["x"][0]) for a in own] for own in found] == [[0, 1]] * 2
