import gc
import json
import random
import sys
import threading
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional as F

import perdure
from perdure import InputError, RunError
from perdure.fisher.conversion import as_factors
from perdure.fisher.elastic import ElasticWeights
from perdure.online import OnlineLearner
from support import GROWING, QUICK, assert_close, checkpoint, perdure_says, wait_for

PLAIN = ["optimizer=sgd", "optimizer.momentum=0", "optimizer.lr=0.05", "optimizer.weight_decay=0", "guard=none"]
PLAIN += ["schedule=constant", "schedule.warmup=0"]


def stored(folder, file="adapter_model"):
    return load_file(Path(folder, "adapters/latest", f"{file}.safetensors"))


def fed(learner, examples):
    for example in examples:
        learner.learn(example)
    return learner


def unmarked(predictions):
    """A learner marks no row as unfamiliar, as its features move."""
    return [{key: value for key, value in row.items() if key != "unfamiliar"} for row in predictions]


def test_steps_equal_gradient_descent_on_the_weighted_loss_and_the_runs_penalty(run, rows):
    examples = [row | {"quality": q} for row, q in zip(rows(8), [1, 0.5, 0.1, 0.4, 0.9, 0.3, 0.29, 0.6], strict=True)]
    learner = fed(OnlineLearner(run, [*PLAIN, "train.batch_size=2", "method.strength=7"]), examples)
    learner.save("out")

    model, kept = perdure.load(run), [row for row in examples if row["quality"] >= 0.3]
    term = ElasticWeights(**checkpoint(run)["method"]["terms"][0])
    optimizer, losses = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.05), []
    order = model.view(None).task.transform.order
    for batch in (kept[:2], kept[2:4], kept[4:]):
        x, labels, qualities = (torch.tensor([row[key] for row in batch]) for key in ("x", "label", "quality"))
        each, penalty = F.cross_entropy(model(x[:, order]), labels, reduction="none"), 7 * term.penalty(model.network)
        optimizer.zero_grad()
        ((qualities * each).mean() + penalty).backward()
        optimizer.step()
        losses += each.tolist()
    assert_close(perdure.load("out").state_dict(), model.state_dict(), 1e-6)
    norm = torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad]).norm()
    expected = {"steps": 3, "examples": 6, "skipped": 2, "dropped": 0, "lr": 0.05, "mean_quality": 3.7 / 6}
    expected |= {"mean_loss": sum(losses) / 6, "penalty": penalty.item(), "grad_norm": norm.item()}
    assert {name: learner.statistics()[name] for name in expected} == pytest.approx(expected, rel=1e-3)


def test_an_unfinished_batch_counts_by_its_rows(run, rows):
    fed(OnlineLearner(run, [*PLAIN, "train.batch_size=4"]), rows(1)).save("quarter")
    fed(OnlineLearner(run, [*PLAIN, "optimizer.lr=0.0125"]), rows(1)).save("slower")
    assert_close(stored("quarter"), stored("slower"), 1e-7)


def test_on_a_noisy_stream_scores_help_learning_and_the_penalty_stops_forgetting(run, rows, capsys):
    stream, draw = rows(2400, task="perm2"), random.Random(0)
    for row in stream[::3]:
        row |= {"label": (row["label"] + draw.randrange(1, 10)) % 10, "quality": 0.1}

    def scores(name, examples, *changes):
        settings = ["train.batch_size=16", "optimizer.lr=1e-2", "schedule.warmup=5", "online.schedule_steps=150"]
        fed(OnlineLearner(run, [*settings, "online.consolidate_every=null", *changes]), examples).save(name)
        return json.loads(perdure_says(capsys, "evaluate", name, "--json"))["scores"]

    old, new = scores("scored", stream)
    assert new > scores("ignored", [row | {"quality": 1} for row in stream])[1] + 0.02
    assert old > scores("free", stream, "method.strength=0")[0] + 0.2


def test_a_restored_learner_goes_on_to_the_bit_and_reset_goes_back(run, rows):
    settings, examples = ["online.consolidate_every=25", "method.every=3", "preset=realtime"], rows(60, task="perm2")
    whole = fed(OnlineLearner(run, settings), examples[:10])
    whole.strength = 500
    fed(whole, examples[10:32]).save("part")
    fed(whole, examples[32:]).save("whole")
    again = fed(OnlineLearner("part"), examples[32:])
    again.save("again")
    for file in ("adapter_model", "fisher", "learner"):
        assert_close(stored("again", file), stored("whole", file))
    assert again.statistics() == whole.statistics()
    assert (again.statistics()["consolidations"], again.strength) == (2, 500)
    probe = [row["x"] for row in examples]
    assert whole.predictions(probe, "perm2") == list(perdure.load("whole").predictions(probe, "perm2"))
    whole.restore("part")
    assert whole.predictions(probe, "perm2") == list(perdure.load("part").predictions(probe, "perm2"))
    whole.reset()
    assert whole.predictions(probe) == unmarked(perdure.load(run).predictions(probe))
    assert whole.statistics()["steps"] == 0
    whole.save("whole")
    with pytest.raises(InputError, match="in use"):
        whole.save(run)


def test_start_task_moves_the_anchor_restarts_the_schedule_and_names_the_task(run, rows):
    learner = fed(OnlineLearner(run), rows(12))
    assert (learner.strength, learner.statistics()["lr"]) == (20, pytest.approx(0.002 * 12 / 100))
    assert learner.statistics()["penalty"] > 0
    learner.start_task("perm3")
    learner.start_task()
    found = fed(learner, rows(1)).statistics()
    assert (found["penalty"], found["consolidations"], found["lr"]) == (0, 1, pytest.approx(0.002 / 100))
    learner.strength = 0
    assert fed(learner, rows(3)).statistics()["penalty"] == 0
    learner.save("out")
    assert perdure.load("out").tasks == ["perm1", "perm3"]


@pytest.mark.parametrize("space", ["kronecker", "product"])
def test_a_fisher_that_becomes_one_for_factors_keeps_the_penalty_of_every_single_weight(space):
    folder = perdure.run([*QUICK, "benchmark.n_tasks=1", "benchmark.scenario=task", f"method.space={space}"])["folder"]
    network, term = perdure.load(folder).network, ElasticWeights(**checkpoint(folder)["method"]["terms"][0])
    converted, draw = ElasticWeights(as_factors(term.fisher, network, term.anchor), term.anchor), random.Random(0)
    for name in [*term.anchor] * 3:
        weight = network.get_parameter(name).data
        weight.view(-1)[draw.randrange(weight.numel())] += 0.5
        assert converted.penalty(network).item() == pytest.approx(term.penalty(network).item(), rel=1e-4, abs=1e-12)
        weight.copy_(term.anchor[name])


def test_a_full_queue_drops_its_oldest_and_submit_waits_for_no_step(run, rows, warnings):
    examples, learner = rows(10), OnlineLearner(run, ["online.queue=4"])
    with learner._learning:  # as during a step
        feeder = threading.Thread(target=lambda: [learner.submit(row) for row in [*examples, {"quality": 1}]])
        feeder.start()
        feeder.join(30)
        assert not feeder.is_alive()
    assert not learner.submit(examples[0] | {"quality": 0})
    assert learner.drain() == 4
    assert [learner.statistics()[name] for name in ("steps", "dropped", "skipped", "malformed")] == [3, 7, 1, 1]
    assert "no 'label'" in warnings()
    probe = [row["x"] for row in examples]
    assert learner.predictions(probe) == fed(OnlineLearner(run), examples[-3:]).predictions(probe)
    unqueued = OnlineLearner(run, ["preset=batch"])
    assert all(map(unqueued.submit, examples))
    assert [unqueued.statistics()[name] for name in ("steps", "waiting")] == [1, 2]


def test_predictions_during_background_learning_come_from_whole_steps(run, rows):
    examples, probe, settings = rows(60), [rows(1)[0]["x"]] * 2, ["schedule.warmup=0"]
    reference = OnlineLearner(run, settings)
    possible = [reference.predictions(probe), *(fed(reference, [row]).predictions(probe) for row in examples)]
    seen = []
    with OnlineLearner(run, settings) as learner:
        for row in examples:
            learner.submit(row)
            seen += [learner.predictions(probe) for _ in range(3)]
        wait_for(lambda: learner.statistics()["steps"] == 60)
    assert all(answer in possible for answer in seen)
    assert learner.predictions(probe) == possible[-1] != possible[0]
    assert not any(thread.name == "perdure-online" for thread in threading.enumerate())


def test_a_failure_in_the_background_is_raised_and_the_last_good_weights_serve(run, rows):
    learner = OnlineLearner(run, ["guard.max_loss=1e-12", "guard.max_consecutive_skips=2"]).start()
    for row in rows(2, label=3):
        learner.submit(row)
    wait_for(lambda: learner._thread is None)
    with pytest.raises(RunError, match="2 steps in a row were skipped"):
        learner.submit(rows(1)[0])
    probe = [row["x"] for row in rows(5)]
    assert learner.predictions(probe) == unmarked(perdure.load(run).predictions(probe))


def test_weights_that_diverge_are_neither_served_nor_saved(run, rows):
    learner, probe = OnlineLearner(run, [*PLAIN, "optimizer.lr=1e30"]), [rows(1)[0]["x"]]
    learner.predict(probe)
    with pytest.raises(RunError, match="no longer finite"):
        fed(learner, rows(20, label=3))
    with pytest.raises(RunError, match="no longer finite"):
        learner.save("out")
    assert not Path("out/result.json").exists()


def test_nothing_is_kept_of_each_example(run, rows):
    learner, examples = OnlineLearner(run, ["train.batch_size=4", "online.consolidate_every=100"]), rows(500)
    learner.predict([examples[0]["x"]])
    blocks = []
    for _ in range(3):
        fed(learner, examples)
        gc.collect()
        sys._clear_type_cache()
        blocks.append(sys.getallocatedblocks())
    assert blocks[2] - blocks[1] < 100  # one object for each of the 125 steps would be more


def text_rows(text_tasks, folder, **fields):
    lines = (text_tasks / folder / "train.jsonl").read_text().splitlines()
    return [json.loads(line) | {"quality": 0.9} | fields for line in lines]


@pytest.mark.parametrize(
    ("model", "scenario"), [("bert", "task"), ("bert", "class"), ("t5", "task"), ("llama", "class")]
)
@pytest.mark.parametrize("name", ["weather", "sky"])
@pytest.mark.sampled(2)
def test_a_new_task_is_learned_with_the_benchmarks_labels_or_with_those_that_come(
    model, scenario, name, on_text, tiny, text_tasks, capsys
):
    settings = [f"model.name='{tiny(model)}'", f"benchmark.scenario={scenario}", "benchmark.n_tasks=1"]
    settings += [
        "benchmark.max_test_rows=12",
        "train.steps_per_task=2",
        "adapter.targets='.*(v|value|_proj|o|lm_head)'",
    ]
    run = perdure.run([*on_text, *settings])
    stream = text_rows(text_tasks, "weather", task=name)
    changes = ["optimizer.lr=1e-2", "schedule.warmup=0", "train.batch_size=4", "method.strength=0"]
    learner = OnlineLearner(run["folder"], changes).start()
    fed(learner, stream[:60] + text_rows(text_tasks, "animals")[:3] + stream).save("out")
    learner.stop()
    texts = [row["text"] for row in stream[:30]]
    answers = learner.predict(texts, name)
    assert answers == perdure.load("out").predict(texts, name)
    assert sum(answer == row["label"] for answer, row in zip(answers, stream, strict=False)) >= 24
    scores = json.loads(perdure_says(capsys, "evaluate", "out", "--json"))
    assert scores["tasks"] == ["animals", name]
    assert scores["scores"][1] is None if name == "sky" else scores["scores"][1] > 0.7


def test_a_row_without_a_task_goes_to_the_one_that_has_its_label(on_text, text_tasks):
    run = perdure.run([*on_text, "train.steps_per_task=2"])
    learner = fed(OnlineLearner(run["folder"], ["schedule.warmup=0"]), text_rows(text_tasks, "animals")[:3])
    with pytest.raises(InputError, match="Give the row a 'task'"):
        learner.learn(text_rows(text_tasks, "animals", label="fish")[0])
    learner.save("out")
    before, after = load_file(Path(run["folder"], "adapters/02-weather/heads.safetensors")), stored("out", "heads")
    assert [torch.equal(before[key], after[key]) for key in ("0.weight", "1.weight")] == [False, True]


@pytest.mark.parametrize(
    "setting",
    [
        "method=ewc",
        "method=olora",
        "method=merge",
        "adapter=none growth=none",
        f"growth=depth {' '.join(GROWING)}",
        f"growth=width {' '.join(GROWING)} benchmark.scenario=task",
    ],
)
def test_any_kind_of_run_goes_on(setting, rows, warnings):
    folder, probe = perdure.run([*QUICK, *setting.split()])["folder"], [row["x"] for row in rows(4)]
    for number, changes in enumerate([[], ["preset=stable"]]):
        learner = OnlineLearner(folder, ["method=ewc_pp", *changes])
        before = learner.predictions(probe, "perm1")
        assert before == unmarked(perdure.load(folder).predictions(probe, "perm1"))
        fed(learner, rows(3, task="perm1") + rows(3)).save(str(number))
        assert (
            before != learner.predictions(probe, "perm1") == list(perdure.load(str(number)).predictions(probe, "perm1"))
        )
    unprotected = setting in ("method=olora", "method=merge")
    assert (learner.statistics()["penalty"] == 0) == ("has no Fisher" in warnings()) == unprotected


def test_responses_plain_text_images_and_numbers_are_learned_too(tiny, on_corpus, image_tasks):
    Path("qa/one").mkdir(parents=True)
    for split, word in (("train", "purr"), ("test", "bark")):
        pairs = (json.dumps({"ask": f"{word} {filler}", "say": "cat"}) for filler in ("the", "a", "is", "of"))
        Path(f"qa/one/{split}.jsonl").write_text("\n".join(pairs))
    answering = ["benchmark=files", "benchmark.path=qa", "benchmark.prompt_column=ask", "benchmark.response_column=say"]
    seeing = ["benchmark=files", f"benchmark.path={image_tasks}", f"model.name={tiny('vit')}"]
    for settings, row in (
        ([*answering, f"model.name={tiny('gpt2')}"], {"ask": "wing", "say": "bird nest tweet"}),
        (on_corpus, {"text": "the very wet umbrella drizzle and some hot bright shade " * 3}),
        (seeing, {"image": image_tasks / "a/train/0/0.png", "label": 1}),
        (["experiment=lora_demo"], {"x": [1, 0, 0, 1], "label": [1] * 8}),
    ):
        folder = perdure.run([*settings, "train.steps_per_task=1"])["folder"]
        learner = OnlineLearner(folder, ["schedule.warmup=0", "method=finetune", "train.batch_size=2"])
        first = fed(learner, [row | {"quality": 1}] * 2).statistics()["mean_loss"]
        assert fed(learner, [row | {"quality": 1}] * 10).statistics()["mean_loss"] < first


@pytest.mark.parametrize("logits", ["seen", "current"])
def test_new_classes_that_come_in_any_order_keep_their_heads_when_saved(logits, rows):
    classes = ["benchmark.scenario=class", "head=linear", "benchmark.n_tasks=1", f"benchmark.train_logits={logits}"]
    learner = OnlineLearner(perdure.run([*QUICK, *classes])["folder"], ["schedule.warmup=0", "method.every=1"])
    order = [("a", 3), ("b", "x"), ("b", "y"), ("a", "z"), ("a", "x"), ("a", "w")]  # so b has a head before a
    stream = [row | {"task": task, "label": label} for row, (task, label) in zip(rows(6), order, strict=True)]
    fed(learner, stream).save("out")
    again, probe = OnlineLearner("out"), [row["x"] for row in stream]
    assert fed(again, stream).predictions(probe, "a") == fed(learner, stream).predictions(probe, "a")
    assert perdure.load("out").labels("a")[10:] == ["z", "w", "x", "y"]
