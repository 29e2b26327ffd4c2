"""Every method in real runs: that it does something, and that it works with all the rest."""

import json
import logging
from pathlib import Path

import pytest

import perdure
from perdure import cli
from perdure.checkpointing.checkpoints import Checkpoints
from perdure.distributed import memory
from support import GROWING, QUICK, Command, assert_close, assert_same_run, checkpoint, events, interrupt, result

METHODS = ["ewc", "online_ewc", "si", "lwf", "replay", "der_pp", "olora", "frozen", "separate", "joint", "merge"]
METHODS += ["ewc_lora", "inflora", "sd_lora", "n_lora", "ella", "gpm", "agem", "er_ace", "icarl", "routed"]
FOR_CLASSES = ("er_ace", "icarl")
TERMS = {method: {"penalty"} for method in ("ewc", "online_ewc", "si", "lwf", "olora", "ewc_lora", "n_lora", "ella")}
TERMS |= {"replay": {"replay"}, "der_pp": {"replay", "logits"}, "er_ace": {"replay"}, "icarl": {"replay"}}
CLASSES = "benchmark.scenario=class benchmark.repeated_labels=apart"
ALL_TERMS = set().union(*TERMS.values())
LEARNS = [*QUICK, "growth=none", "model.hidden=[64]", "model.pretrain_steps=200", "train.steps_per_task=100"]
LEARNS += ["optimizer.lr=1e-2", "adapter.rank=16", "adapter.alpha=32", "benchmark.scenario=task"]


SHARED = [*LEARNS, "benchmark.scenario=domain"]


def chosen(method):
    more = CLASSES if method in FOR_CLASSES else "method.width=64" if method == "routed" else ""
    return f"method={method} {more}".split()


@pytest.fixture(scope="module")
def unprotected(tmp_path_factory):
    return perdure.run([*SHARED, "method=finetune", f"out={tmp_path_factory.mktemp('finetune')}"])


@pytest.mark.parametrize(
    "setting",
    [
        *("ewc method.strength=20", "online_ewc method.strength=20", "si method.strength=5", "lwf method.strength=0.3"),
        *("replay", "der_pp method.beta=0", "finetune replay.size=200", "separate", "joint"),
        *("ewc_lora", "inflora method.power=1", "gpm", "agem", "ella method.strength=10"),
    ],
)
def test_it_keeps_the_first_task_better_than_fine_tuning(setting, unprotected):
    run = perdure.run([*SHARED, *f"method={setting}".split()])
    kept, last = run["matrix"][-1]
    assert kept > unprotected["matrix"][-1][0] + 0.05
    assert last > 0.4


@pytest.mark.parametrize("method", FOR_CLASSES)
def test_it_keeps_old_classes_that_fine_tuning_loses(method):
    kept, last = perdure.run([*LEARNS, *chosen(method), "replay.size=100"])["matrix"][-1]
    assert kept > 0.6 < last


def test_n_lora_makes_its_update_sparse():
    folders = (perdure.run([*QUICK, "method=n_lora", f"method.strength={s}"])["folder"] for s in (0, 0.01))
    free, penalised = (perdure.load(folder).backbone.layers[0].delta_weight().abs() for folder in folders)
    assert penalised.median() < free.median() / 3


def test_sd_lora_changes_the_size_of_an_earlier_update_and_not_its_direction():
    folder = perdure.run([*QUICK, "method=sd_lora", "growth=none"])["folder"]
    first, weights = perdure.load(folder, after="perm1").backbone.layers[0], checkpoint(folder)["weights"]
    ratios = weights["backbone.layers.0.kept_B"][first.lora_B != 0] / first.lora_B[first.lora_B != 0]
    assert weights["backbone.layers.0.kept_A"].equal(first.lora_A)
    assert ratios.std() < 1e-5 < 0.01 < abs(ratios.mean() - 1)


@pytest.mark.parametrize("method", ["frozen", "separate"])
def test_with_a_head_for_each_task_it_learns_and_forgets_nothing(method):
    run = perdure.run([*LEARNS, f"method={method}"])
    assert run["matrix"][1][0] == run["matrix"][0][0] > 0.6


def test_olora_makes_the_new_adapter_orthogonal_and_leaves_the_old_one_alone():
    overlaps = []
    for strength in (0, 0.5):
        run = perdure.run([*LEARNS, "method=olora", f"method.strength={strength}", "optimizer.weight_decay=0.1"])
        weights = {name.rpartition(".")[2]: tensor for name, tensor in checkpoint(run["folder"])["weights"].items()}
        first = perdure.load(run["folder"], after="perm1").backbone.layers[0]
        assert_close([weights["kept_A"], weights["kept_B"]], [first.lora_A.data, first.lora_B.data])
        overlaps.append((weights["kept_A"] @ weights["lora_A"].T).abs().mean())
        assert run["cost"]["state_bytes"] == 4 * 16 * (64 + 64)
    assert overlaps[1] < overlaps[0] / 20


@pytest.mark.parametrize("method", [*METHODS, "ewc_pp replay.size=50 replay.balanced=true"])
@pytest.mark.sampled(2)
def test_with_growth_it_resumes_to_the_bit_and_evaluates_to_its_matrix(method, capsys):
    overrides = [
        *QUICK,
        *GROWING,
        *chosen(method),
        "evaluation.every_n_steps=20",
        "train.keep_optimizer=true",
    ]
    reference = perdure.run([*overrides, "out=reference"])
    assert len(reference["growth"]) == 4
    assert max(event["output_change"] for event in reference["growth"]) < 1e-5
    interrupt([*overrides, "out=run"], step=57)
    perdure.resume("run")
    assert_same_run("run", "reference")
    capsys.readouterr()
    assert cli.main(["evaluate", "run", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["scores"] == reference["matrix"][-1]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.sampled(3)
def test_two_ranks_that_accumulate_match_one_that_does_not(method):
    overrides = [*QUICK, *GROWING, "train.steps_per_task=22", "benchmark.scenario=task", *chosen(method)]
    overrides += ["benchmark.n_tasks=3", "benchmark.max_train_rows=62", "optimizer=sgd", "optimizer.lr=0.02"]
    overrides += ["method.labels=observed"] * ("ewc" in method) + ["replay.size=30", "replay.batch_size=3"] * (
        method in ("replay", "der_pp", "agem", *FOR_CLASSES)
    )
    two = ["trainer.accelerator=cpu", "trainer.devices=2", "train.batch_size=10", "train.accumulate=2"]
    command = Command("run", *overrides, *two, "out=two")
    one = perdure.run([*overrides, "train.batch_size=20"])
    command.expect(0)
    assert_close(checkpoint("two")["weights"], checkpoint(one["folder"])["weights"], 1e-4)
    assert_close(checkpoint("two")["replay"], checkpoint(one["folder"])["replay"])
    ours, theirs = (events(folder, "step")[-1] for folder in ("two", one["folder"]))
    for term in theirs.keys() & {"loss", "penalty", "replay", "logits"}:
        assert ours[term] == pytest.approx(theirs[term], rel=1e-3, abs=1e-7)


@pytest.mark.parametrize(
    ("method", "model"), [*((m, "bert") for m in METHODS), *((m, "t5") for m in METHODS if m not in FOR_CLASSES)]
)
@pytest.mark.sampled(3)
def test_on_a_transformer_and_on_a_quantised_one(method, model, on_text, tiny, capsys):
    scenario = "class" if model == "bert" and method != "separate" else "task"
    overrides = [*on_text, f"model.name='{tiny(model)}'", f"benchmark.scenario={scenario}", f"method={method}"]
    overrides += ["model.quantize=int8"] * (model == "bert")
    overrides += ["head=lda"] * (scenario == "class" and method not in (*FOR_CLASSES, "routed"))  # keeps all training
    run = perdure.run(
        [*overrides, "train.steps_per_task=4", "benchmark.max_train_rows=32", "benchmark.max_test_rows=6"]
    )
    assert run["steps"]["taken"] == (0 if method == "frozen" else 8)  # neither model has a head that trains
    added = {name for step in events(run["folder"], "step") for name in ALL_TERMS if step.get(name, 0) > 0}
    assert added == TERMS.get(method, set())
    capsys.readouterr()
    assert cli.main(["evaluate", run["folder"], "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["scores"] == run["matrix"][-1]


@pytest.mark.parametrize(
    "method", ["ewc", "si", "lwf", "replay", "der_pp", "olora", "separate", "merge", "ewc_lora", "sd_lora", "icarl"]
)
@pytest.mark.sampled(2)
def test_init_from_continues_as_one_run_would(method):
    whole = perdure.run([*QUICK, *chosen(method), "benchmark.n_tasks=3"])
    first = perdure.run([*QUICK, *chosen(method)])
    continued = perdure.run([f"init_from={first['folder']}", "benchmark.n_tasks=3"])
    assert_close(checkpoint(continued["folder"])["weights"], checkpoint(whole["folder"])["weights"])
    assert continued["matrix"][-1] == whole["matrix"][-1]


def test_each_task_of_a_separate_run_predicts_and_exports_with_its_own_adapter(capsys):
    run = perdure.run([*QUICK, "method=separate"])
    model, rows = perdure.load(run["folder"]), [[(i * j % 7) / 7 for i in range(64)] for j in range(20)]
    first = list(perdure.load(run["folder"], after="perm1").predictions(rows))
    assert list(model.predictions(rows, "perm2")) != first == list(model.predictions(rows, "perm1"))
    with pytest.raises(perdure.InputError, match="name one with --task"):
        model.predict(rows)
    assert cli.main(["export", run["folder"], "--out", "any"]) == 2
    assert cli.main(["export", run["folder"], "--out", "one", "--task", "perm1"]) == 0
    file = "adapter_model.safetensors"
    assert Path("one", file).read_bytes() == Path(run["folder"], "adapters/01-perm1", file).read_bytes()
    with pytest.raises(perdure.InputError, match="cannot continue each other"):
        perdure.run([f"init_from={run['folder']}", "benchmark.n_tasks=3", "method=finetune"])


def test_checkups_find_the_dip_that_the_matrix_misses_and_change_nothing():
    overrides = [
        *LEARNS,
        "method=replay",
        "benchmark.n_tasks=3",
        "train.steps_per_task=40",
        "benchmark.max_test_rows=100",
    ]
    plain, watched = perdure.run(overrides), perdure.run([*overrides, "evaluation.every_n_steps=2"])
    assert_close(checkpoint(watched["folder"])["weights"], checkpoint(plain["folder"])["weights"])
    assert "worst_case" not in plain["metrics"]
    rows = [event["test"] for event in events(watched["folder"], "checkup")]
    assert [len(row) for row in rows] == [1] * 20 + [2] * 20
    worst = [min(row[j] for row in rows + watched["matrix"][j:] if len(row) > j) for j in range(3)]
    assert watched["worst"] == worst
    assert watched["metrics"]["worst_case"] == pytest.approx(sum(worst) / 3)
    assert worst[0] < min(row[0] for row in watched["matrix"])


def test_checkups_cannot_begin_after_tasks_that_had_none():
    first = perdure.run(QUICK)
    with pytest.raises(perdure.InputError, match="worst case is unknown"):
        perdure.run([f"init_from={first['folder']}", "benchmark.n_tasks=3", "evaluation.every_n_steps=5"])


def test_future_tasks_can_be_left_unscored():
    run = perdure.run([*QUICK, "evaluation.future_tasks=false"])
    assert (run["untrained"], run["matrix"][0][1], run["metrics"]["forward_transfer"]) == ([None, None], None, None)
    assert run["metrics"]["forgetting"] is not None


WEIGHTS = 64 * 32 + 32 + 32 * 32 + 32 + 32 * 10 + 10


@pytest.mark.parametrize(
    ("method", "trainable", "state_bytes", "examples"),
    [
        ("finetune", WEIGHTS, 0, 0),
        ("frozen", 330, 0, 0),
        ("online_ewc method.space=factors", WEIGHTS, 2 * 4 * WEIGHTS, 0),
        ("ewc method.space=factors", WEIGHTS, 2 * 2 * 4 * WEIGHTS, 0),
        ("der_pp replay.size=70", WEIGHTS, 70 * (8 + 4 * 10), 70),
        ("joint", WEIGHTS, 0, 2 * 1170),
    ],
)
def test_the_cost_is_recorded(method, trainable, state_bytes, examples):
    run = perdure.run([*QUICK, "adapter=none", "growth=none", *f"method={method}".split()])
    cost = result(run["folder"])["cost"]
    assert (cost["trainable_parameters"], cost["state_bytes"], cost["stored_examples"]) == (
        trainable,
        state_bytes,
        examples,
    )
    assert cost["train_seconds"] > 0 < cost["train_cpu_seconds"]
    assert 1e8 < cost["peak_memory_bytes"] < 1e11


def test_the_peak_of_memory_includes_the_writing_of_the_last_checkpoint(monkeypatch):
    saved, save = [], Checkpoints.save
    monkeypatch.setattr(Checkpoints, "save", lambda *given: saved.append(save(*given)))
    monkeypatch.setattr(memory, "peak_bytes", lambda: len(saved))
    run = perdure.run(QUICK)
    assert result(run["folder"])["cost"]["peak_memory_bytes"] == len(saved) > 0


@pytest.mark.parametrize(
    ("overrides", "warning"),
    [
        (f"{CLASSES} method=si", None),
        (f"{CLASSES} method=si replay.size=10", None),
        (f"{CLASSES} method=si benchmark.train_logits=current", None),
        (f"{CLASSES} method=finetune", None),
        ("method.strength=0", "identically zero on 'perm2'"),
        ("method=olora method.strength=0 train.steps_per_task=5", "identically zero on 'perm2'"),
        ("method=joint replay.size=5", "no effect"),
        ("method=frozen benchmark.scenario=task", "no LoRA layer trains"),
    ],
)
def test_warnings(overrides, warning, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("perdure"), "propagate", True)
    perdure.run([*QUICK, *overrides.split()])
    said = {record.getMessage() for record in caplog.records if record.name.startswith("perdure")}
    assert [warning in line and "\n" not in line for line in said] == [True] * bool(warning)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("method=olora adapter=none growth=none", "method=olora cannot work with adapter=none"),
        (f"method=separate {CLASSES}", "method=separate cannot work with benchmark.scenario=class"),
        ("method=merge adapter=none growth=none", "method=merge cannot work with adapter=none"),
        ("method=merge method.rule=weighted method.weights=[1]", "1 numbers for 2 tasks"),
        ("method=merge method.weights=2", "average takes no method.weights"),
        ("method=merge method.rule=tie", "Did you mean 'ties'"),
        ("method=inflora growth=width", "method=inflora cannot work with growth=width"),
        ("method=n_lora method.product=reversed", "needs square layers"),
        ("method=gpm method.threshold=[0.9,0.9,0.9,0.9]", "4 numbers for 3 layers"),
        ("method=gpm method.threshold=[high]", "must be a number"),
        ("method=icarl", "method=icarl is for class-incremental learning"),
        (f"method=icarl {CLASSES} head=ncm", "cannot work with head=ncm"),
        (f"method=er_ace {CLASSES} benchmark.train_logits=current", "Set benchmark.train_logits=seen"),
        ("online.queue=3", "is for `perdure adapt`"),
        ("method=replay replay.size=0", "needs a buffer"),
        ("method=der_pp replay.size=0", "needs a buffer"),
        ("replay.size=-1", "at least 0"),
        ("method=frozen adapter.targets=layers.0", "leaves it out"),
        ("evaluation.every_n_steps=0", "at least 1"),
    ],
)
def test_what_cannot_work_is_refused_before_training(overrides, message):
    with pytest.raises(perdure.InputError, match=message):
        perdure.run([*QUICK, *overrides.split()])
    assert not list(Path().iterdir())
