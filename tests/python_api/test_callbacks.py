"""`callbacks`: the user's own Lightning callbacks in a run."""

from pathlib import Path

import pytest
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, StochasticWeightAveraging

import perdure
from own_objects import Counter, groups
from perdure.building import callback_objects
from perdure.callbacks import EWC
from support import QUICK, assert_close, assert_same_run, checkpoint, events, interrupt

TINY = [*QUICK, "train.steps_per_task=6", "model.pretrain_steps=0", "growth=none"]


def test_an_object_sees_the_real_steps_changes_nothing_and_pools_over_seeds():
    counter, settings = Counter(), [*TINY, "method.strength=auto"]
    watched = perdure.run([*settings, "out=runs/0"], callbacks=[counter])
    assert any(watched["strength_trials"]) and counter.batches == 12 and "log" not in vars(counter)
    assert [(event["step"], event["value"]) for event in events("runs/0", "log")] == [(n, n) for n in range(1, 13)]
    perdure.run([*settings, "out=runs/plain"])
    assert_close(checkpoint("runs/0")["weights"], checkpoint("runs/plain")["weights"])
    perdure.run([*settings, "seed=1", "out=runs/1"], callbacks=[counter])
    counter.decay = 0.1
    perdure.run([*settings, "seed=2", "out=runs/2"], callbacks=[counter])
    assert groups("runs") == [["0", "1"], ["2"], ["plain"]]


def test_its_state_resumes_to_the_bit_from_a_target_and_from_an_object():
    perdure.run([*TINY, "out=whole"], callbacks=[Counter(0.5)])
    with callback_objects.lent([Counter(0.5)], Path("stored").absolute()) as (entry,):
        stored = f"{{_target_:{entry['_target_']},path:'{entry['path']}'}}"
    for out, callback in (("named", "{_target_:own_objects.Counter,decay:0.5}"), ("object", stored)):
        interrupt([*TINY, f"callbacks=[{callback}]", f"out={out}"], step=8)
        with pytest.raises(perdure.InputError, match="--trust"):
            perdure.resume(out)
        assert_same_run(perdure.resume(out, trust=True)["folder"], "whole")


def test_what_has_no_effect_is_named():
    class Stopper(Callback):
        def on_train_start(self, trainer, module):
            trainer.should_stop = True

        def on_validation_end(self, trainer, module):
            raise AssertionError

    found = perdure.run(TINY, callbacks=[Stopper()])
    assert found["steps"]["taken"] == 12
    assert "on_validation_end, which a run never calls" in found["warnings"][0]
    assert "use train.patience" in found["warnings"][1]


@pytest.mark.parametrize(
    ("callback", "message"),
    [
        (EarlyStopping("loss"), "Use train.patience"),
        (ModelCheckpoint(), "its own checkpoints"),
        (StochasticWeightAveraging(0.1), "Leave it out"),
        (EWC(), "method="),
        (Counter, "list of objects"),
        ("{_target_:lightning.pytorch.callbacks.EarlyStopping,monitor:loss}", "Use train.patience"),
        ("{_target_:own_objects.Counter,speed:1}", "speed"),
        ("own_objects.Counter", "Give a list such as"),
    ],
)
def test_what_cannot_work_is_refused(callback, message):
    with pytest.raises(perdure.InputError, match=message):
        if isinstance(callback, str):
            perdure.run([*TINY, f"callbacks=[{callback}]", "out=run"])
        else:
            perdure.run([*TINY, "out=run"], callbacks=[callback])
    assert not Path("run").exists()


def test_an_open_file_is_refused_and_not_emptied():
    counter = Counter()
    with Path("notes.txt").open("w") as counter.file, pytest.raises(perdure.InputError, match="open file notes"):
        counter.file.write("kept")
        perdure.run(TINY, callbacks=[counter])
    assert Path("notes.txt").read_text() == "kept"


def test_a_sweep_s_jobs_and_two_ranks_each_get_a_copy():
    settings, counter = [*TINY, "method.labels=observed"], Counter(0.5)
    perdure.run([*settings, "method.strength=2", "out=alone"], callbacks=[Counter(0.5)])
    perdure.sweep([*settings, "method.strength=1,2", "out=sweep"], callbacks=[counter])
    assert_same_run(next(Path("sweep").glob("*strength=2")), "alone")
    perdure.run([*settings, "method.strength=2", "trainer.devices=2", "out=ranks"], callbacks=[counter])
    assert_close(checkpoint("ranks")["weights"], checkpoint("alone")["weights"], 1e-4)
    assert [event["value"] for event in events("ranks", "log")] == list(range(1, 13)) and counter.batches == 0
