"""`perdure check`. Its checks in new processes are among those of the sweeps and the ranks."""

import json

import pytest
from transformers.models.dinov2.modeling_dinov2 import Dinov2Embeddings

from perdure.models.hf import attention
from perdure.selftest import checks, suite
from perdure.selftest.bench import Bench
from perdure.training.network_context import NetworkContext
from support import perdure_says

# These four take new processes, for which "fsdp bf16" stands, and "nf4" stands for the other quantised base.
NAMES = [name for name in checks.CHECKS if name not in ("two jobs", "ddp", "ddp bf16", "fsdp", "int8")]


@pytest.mark.parametrize("part", range(6))
@pytest.mark.sampled(6)
def test_this_machine_passes(part, capsys, monkeypatch):
    monkeypatch.setattr(suite, "_STEPS", 2)  # of the model that is timed
    monkeypatch.setattr(suite, "_PROMPT_WORDS", 8)
    names = [*NAMES[part::6], "speed"]
    report = json.loads(perdure_says(capsys, "check", "--json", "--only", *names))
    statuses = {row["name"]: row["status"] for row in report["checks"]}
    assert list(statuses) == names and set(statuses.values()) <= {"passed", "skipped"}
    assert report["passed"] and report["tokens_per_second"] > 0
    assert report["devices"] != ["cpu"] or "skipped" not in statuses.values()


def test_a_device_that_computes_wrongly_fails_and_the_other_checks_go_on(capsys, monkeypatch):
    on_device, training_loss = Bench.on_device, NetworkContext.training_loss

    def wrongly(bench, *overrides):
        with monkeypatch.context() as patch:
            patch.setattr(NetworkContext, "training_loss", lambda *given: 0.1 * training_loss(*given))
            return on_device(bench, *overrides)

    monkeypatch.setattr(Bench, "on_device", wrongly)
    monkeypatch.setitem(checks.CHECKS, "images", lambda bench: "fine")
    said = perdure_says(capsys, "check", "--only", "training", "images", "--only", "fisher", "generation", status=1)
    assert said == "Error: These checks failed: training, fisher, generation.\n"


@pytest.mark.parametrize("on_the_cpu_too", [False, True])
def test_a_table_of_positions_that_does_not_train_fails(on_the_cpu_too, tmp_path, monkeypatch):
    resample, bench = Dinov2Embeddings.interpolate_pos_encoding, Bench(tmp_path, "cpu")
    on_cpu = bench.on_cpu

    def mended(*overrides):
        monkeypatch.setattr(Dinov2Embeddings, "interpolate_pos_encoding", resample)
        return on_cpu(*overrides)

    monkeypatch.setattr(Dinov2Embeddings, "interpolate_pos_encoding", lambda *given: resample(*given).detach())
    if not on_the_cpu_too:
        bench.on_cpu = mended
    with pytest.raises(checks.RunError, match="position_embeddings has not trained"):
        checks.images(bench)


def test_grouped_queries_that_get_the_wrong_keys_fail(tmp_path, monkeypatch):
    sdpa = attention.sdpa
    monkeypatch.setattr(attention, "sdpa", lambda own, q, k, *more, **named: sdpa(own, q, k.flip(1), *more, **named))
    with pytest.raises(checks.RunError, match="gradients differ"):
        checks.grouped_queries(Bench(tmp_path, "cpu"))
