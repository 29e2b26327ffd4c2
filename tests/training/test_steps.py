"""What the steps of a run are made of, at the default settings."""

import pytest
import torch
from lightning.pytorch import Callback

import perdure
from perdure.evaluation.scoring import Scorer
from perdure.training.network_context import NetworkContext
from support import assert_close, checkpoint

NUMBERS = ["benchmark.n_tasks=1", "model.pretrain_steps=0", "model.hidden=[8]", "growth=none", "method=finetune"]


@pytest.fixture
def trained(monkeypatch):
    """Gives the context and the batch of every training pass."""
    passes, original = [], NetworkContext.training_loss
    monkeypatch.setattr(NetworkContext, "training_loss", lambda *call: passes.append(call) or original(*call))
    return passes


@pytest.mark.parametrize(("more", "sizes"), [([], [12, 12, 11]), (["train.equal_steps=false"], [16, 16, 3])])
def test_an_epoch_does_not_end_in_a_step_of_three_rows(more, sizes, trained):
    perdure.run([*NUMBERS, "benchmark.max_train_rows=35", "train.batch_size=16", "train.epochs=1", *more])
    assert [batch.examples for _, batch in trained] == sizes


@pytest.mark.parametrize(
    ("model", "more", "packs", "grouped"),
    [("llama", [], True, False), ("llama", ["train.group_by_length=true"], False, True), ("bert", [], False, False)],
)
def test_batches_are_random_and_packed_where_they_can_be(model, more, packs, grouped, on_text, tiny, trained):
    settings = [f"model.name={tiny(model)}", "benchmark.n_tasks=1", "method=finetune", "train.epochs=1", *more]
    assert not perdure.run([*on_text, *settings])["warnings"]
    lengths = [batch.inputs["attention_mask"].sum(1) for _, batch in trained]
    spread = torch.stack([own.max() - own.min() for own in lengths]).float().mean()
    assert (trained[0][0].network.packs, bool(spread < 3)) == (packs, grouped)


@pytest.mark.parametrize(
    ("more", "sizes"),
    [
        (["benchmark.max_train_rows=10", "train.batch_size=16"], [10]),
        (["benchmark.max_train_rows=10", "train.batch_size=4"], [4, 3, 3]),
        (["benchmark.max_train_rows=33", "train.batch_size=1"], [1] * 33),
        (["benchmark.max_train_rows=33", "train.batch_size=1", "train.equal_steps=false"], [1] * 33),
    ],
)
def test_accumulation_computes_no_filler(more, sizes, monkeypatch):
    computed, original = [], Scorer.features

    def noting(scorer, inputs):
        computed.extend([len(inputs["x"])] * torch.is_grad_enabled())
        return original(scorer, inputs)

    monkeypatch.setattr(Scorer, "features", noting)
    perdure.run([*NUMBERS, "train.accumulate=32", "train.epochs=1", *more])
    assert computed == sizes


@pytest.mark.parametrize("method", ["der_pp", "lwf replay.size=9", "ewc_pp method.every=1 method.labels=observed"])
def test_batches_without_rows_change_nothing(method):
    settings = [*NUMBERS[1:-1], "benchmark.n_tasks=2", "benchmark.max_train_rows=11", *f"method={method}".split()]
    settings += ["train.epochs=2", "optimizer=sgd", "optimizer.lr=0.1"]
    perdure.run([*settings, "train.batch_size=1", "train.accumulate=8", "out=parts"])
    perdure.run([*settings, "train.batch_size=8", "out=whole"])
    assert_close(checkpoint("parts")["weights"], checkpoint("whole")["weights"], 1e-5)


def test_a_failure_in_scoring_costs_a_language_model_no_step(on_text, tiny, trained, monkeypatch):
    settings = [*on_text, f"model.name={tiny('llama')}", "benchmark.n_tasks=1", "train.steps_per_task=2", "out=run"]
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("perdure.runs.loop.TaskLoop._record_task", lambda _: 1 / 0)
        perdure.run(settings)
    assert perdure.resume("run")["status"] == "finished"
    assert len(trained) == 2


class HalvesTheRateTooLate(Callback):
    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        trainer.optimizers[0].param_groups[0]["lr"] /= 2


def test_a_rate_that_the_schedule_would_replace_is_named():
    found = perdure.run([*NUMBERS, "train.steps_per_task=2"], callbacks=[HalvesTheRateTooLate()])
    assert ["parameter group's lr" in warning for warning in found["warnings"]] == [True]
