import dataclasses
import pydoc
from pathlib import Path

import pytest
from hydra import compose, initialize_config_dir

import perdure
from perdure.building.config import parse
from perdure.checkpointing.checkpoints import Checkpointing
from perdure.configuration import shipped
from perdure.configuration.loader import COMPONENT_GROUPS, Loader
from perdure.configuration.quoting import quoted
from perdure.configuration.settings import resolve
from perdure.configuration.stored import stored_settings
from perdure.distributed.hardware import Hardware
from perdure.storage.folder import RunFolder
from perdure.training.settings import Training
from support import QUICK


def settings(*overrides, config_dir=None):
    return resolve(Loader(config_dir).compose(list(overrides)))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("method.strenght=1", "Did you mean 'method.strength'"),
        ("trian.epochs=1", "Did you mean 'train.epochs'"),
        ("lr=1", "Did you mean 'optimizer.lr'"),
        ("metod=finetune", "Did you mean 'method'"),
        ("+train.epoch=1", "'train.epoch'. Did you mean 'epochs'"),
        ("+sede=1", "Did you mean 'seed'"),
        ("method=ewcpp", "Did you mean 'ewc_pp'"),
        ("experiment=digit", "Did you mean 'digits'"),
        ("method.space=kroneker", "Did you mean 'kronecker'"),
        ("method=finetune method.strength=1", "with method=finetune"),
        ("schedule=wsd schedule.cycle=9", "It is a key of schedule=cyclic_cosine"),
        ("growth=none growth.patience=3", "with growth=none"),
        ("adapter.rank=0", "adapter.rank=0 is not valid: it must be at least 1"),
        ("adapter.rank=2.5", "adapter.rank=2.5 is not valid: it must be of type int"),
        ("method.strength=-1", "must be at least 0"),
        ("method.strength=inf", "must be finite"),
        ("optimizer.lr=nan", "optimizer.lr=nan"),
        ("optimizer.lr=null", "optimizer.lr=None"),
        ("train.batch_size=0", "train.batch_size=0"),
        ("model.hidden=7", "model.hidden=7"),
        ("adapter.targets=layer.0", "matches no linear layer. Did you mean 'layers.0'"),
        ("adapter=none growth=rank", "growth=rank cannot work with adapter=none"),
        ("adapter=none growth=none method.space=product", "method.space=product needs LoRA"),
        ("model=hf", "Use model=mlp"),
        ("benchmark=files", "needs benchmark.path"),
        ("benchmark=files benchmark.path=nowhere", "nowhere is not a folder"),
        ("experiment=clinc data_dir=nowhere", "clinc150"),
        ("benchmark.scenario=class", "both have '0'"),
        ("trainer.precision=16-mixed", "Did you mean 'bf16-mixed'"),
        ("trainer.num_nodes=2", "torchrun or srun"),
        ("seed=1,2", "Add -m"),
        ("seed", "not of the form KEY=VALUE"),
        ("seed=${nothing}", "cannot be resolved"),
        ("method._target_=os.system", "must be a dataclass that extends"),
    ],
)
def test_bad_input_is_named_and_leaves_nothing_behind(overrides, message):
    with pytest.raises(perdure.InputError) as caught:
        perdure.run(overrides.split())
    assert message in str(caught.value)
    assert not list(Path().iterdir())


def test_each_space_looks_up_its_own_strength_and_the_command_line_wins():
    assert settings()["method"]["strength"] == 20
    assert settings("method.space=product")["method"]["strength"] == 100
    assert settings("experiment=clinc", "method.space=factors")["method"]["strength"] == 1000
    assert settings("method.space=product", "method.strength=3")["method"]["strength"] == 3
    assert settings("adapter=none")["method"]["space"] == "kronecker"
    of_a_paper = [settings("experiment=permuted_mnist_der", f"method={name}") for name in ("online_ewc", "ewc_pp")]
    assert [one["method"]["space"] for one in of_a_paper] == ["factors", "kronecker"]


def test_an_experiments_settings_do_not_follow_another_option():
    assert settings("model=hf")["model"].keys() == settings("experiment=clinc")["model"].keys()
    assert settings("model=mlp")["model"]["pretrain_steps"] == 300
    own_data = settings("benchmark=files")
    assert (own_data["choices"]["model"], own_data["choices"]["growth"]) == ("hf", "none")
    assert (own_data["adapter"]["rank"], own_data["train"]["batch_size"]) == (8, 16)
    assert settings("benchmark=clinc") == settings("experiment=clinc")


@pytest.mark.parametrize(
    ("preset", "expected"),
    [
        ("online", (0.002, 0.01, 1, 2000, 1.0, 0.3, 64)),
        ("realtime", (0.001, 0.01, 1, 2000, 1.0, 0.3, 32)),
        ("batch", (0.002, 0.01, 8, 2000, 1.0, 0.3, 0)),
        ("stable", (0.0005, 0.02, 1, 5000, 0.5, 0.5, 64)),
    ],
)
def test_a_preset_beats_the_experiment_and_the_command_line_beats_it(preset, expected):
    c = Loader().compose([f"preset={preset}"])
    found = c.optimizer.lr, c.optimizer.weight_decay, c.train.batch_size, c.method.strength, c.guard.max_grad_norm
    assert (*found, c.online.threshold, c.online.queue) == expected
    assert (c.method.space, c.schedule.warmup, c.schedule.floor) == ("factors", 100, 1e-5)
    changed = settings(f"preset={preset}", "optimizer.lr=0.005", "schedule=one_cycle", "method=si", "guard=none")
    assert (parse(changed).optimizer.lr, changed["schedule"]["peak"], changed["method"]["strength"]) == (
        0.005,
        0.01,
        6.4,
    )
    assert type(parse(settings("experiment=moe_growth", f"preset={preset}")).schedule).__name__ == "Cosine"


def test_epochs_on_the_command_line_beat_an_experiments_steps():
    assert settings("experiment=lora_demo", "train.epochs=2")["train"]["steps_per_task"] is None
    assert settings("train.epochs=2", "train.steps_per_task=7")["train"]["steps_per_task"] == 7


def defaults(schema):
    fields = dataclasses.fields(schema)
    return {f.name: f.default_factory() if f.default is dataclasses.MISSING else f.default for f in fields}


@pytest.mark.parametrize(("group", "option"), [(g, o) for g in COMPONENT_GROUPS for o in shipped.options(g)])
def test_each_yaml_lists_exactly_its_schema_with_the_same_defaults(group, option):
    section = settings("experiment=none", f"{group}={option}")[group]
    assert defaults(pydoc.locate(section.pop("_target_"))) == section


def test_the_plain_sections_match_their_schemas_and_every_experiment_parses():
    root = settings("experiment=none")
    for key, schema in (("train", Training), ("trainer", Hardware), ("checkpoint", Checkpointing)):
        assert root[key] == defaults(schema)
    for name in shipped.options("experiment"):
        path = ["benchmark.path=."] * (name in ("classes", "timeline", "blurry"))
        assert parse(settings(f"experiment={name}", *path)).choices["experiment"] == name


def test_users_own_configs():
    for name, text in {
        "experiment/mine": "# @package _global_\ndefaults: [digits, _self_]\ntrain: {epochs: 2}",
        "method/typo": "defaults: [ewc_pp, _self_]\ngama: 0.5",
    }.items():
        Path("conf", name).parent.mkdir(parents=True)
        Path("conf", f"{name}.yaml").write_text(text)
    mine = settings("experiment=mine", config_dir="conf")
    assert (mine["train"]["epochs"], mine["choices"]["model"]) == (2, "mlp")
    with pytest.raises(perdure.InputError, match="Did you mean 'gamma'"):
        perdure.run(["method=typo"], "conf")
    Path("conf/method/finetune.yaml").touch()
    with pytest.raises(perdure.InputError, match="name of the shipped option method=finetune"):
        perdure.run([], "conf")


def test_any_methods_path_becomes_absolute_if_it_names_a_file():
    Path("conf/method").mkdir(parents=True)
    Path("conf/method/mine.yaml").write_text("_target_: mine.Mine\npath: layers.0")
    Path("my text").touch()
    assert settings("method=mine", config_dir="conf")["method"]["path"] == "layers.0"
    combined = settings(*quoted(["method=si+mine", "method.mine.path=my text"]), config_dir="conf")
    assert combined["method"]["mine"]["path"] == str(Path("my text").absolute())

    RunFolder(Path("run")).write_config(combined)
    Path("my text").rename("moved")
    moved = stored_settings(RunFolder(Path("run")), ["method.mine.path=moved"], trust=True)
    assert moved["method"]["mine"]["path"] == str(Path("moved").absolute())


def test_it_runs_inside_another_hydra_app(tmp_path):
    (tmp_path / "theirs.yaml").write_text("answer: 42")
    with initialize_config_dir(str(tmp_path), version_base=None):
        assert perdure.run([*QUICK, "train.steps_per_task=1"])["status"] == "finished"
        assert compose("theirs").answer == 42


@pytest.mark.parametrize("name", ["007", "000_method=a,seed=1", "données (l'été)", "back\\'slash\\"])
def test_paths_and_templates_need_no_quoting(name):
    Path(name).mkdir()
    chosen = settings(
        *quoted(["benchmark=files", f"benchmark.path={name}", f"out={name}", "benchmark.prompt={text}, so:"])
    )
    assert chosen["out"] == chosen["benchmark"]["path"] == str(Path(name).absolute())
    assert chosen["benchmark"]["prompt"] == "{text}, so:"
    assert quoted(["model.name=a/b,c/d", "out=null"]) == ["model.name=a/b,c/d", "out=null"]
