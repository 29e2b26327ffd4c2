"""`perdure merge` on PEFT's adapters and on our own, and `method=merge`."""

import json
import re
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

import perdure
from perdure.lora.peft_reader import read_adapter
from perdure.merging.rules import RULES
from support import QUICK, assert_close, checkpoint, perdure_says

TOKENS = torch.tensor([[5, 9, 14, 7, 20], [11, 6, 6, 22, 8]])
WEIGHTS = "adapter_model.safetensors"


def made_by_peft(base, folder, **settings):
    """Returns each module's update, as PEFT computes it."""
    torch.manual_seed(len(str(folder)))
    model = peft.get_peft_model(base, peft.LoraConfig(init_lora_weights=False, **settings))
    model.save_pretrained(folder)
    modules = model.base_model.model.named_modules()
    return {path: module.get_delta_weight("default").detach() for path, module in modules if hasattr(module, "lora_A")}


def deltas(folder):
    return {path: scale * b @ a for path, (a, b, scale) in read_adapter(Path(folder)).updates.items()}


def logits(model):
    with torch.no_grad():
        return model.eval()(input_ids=TOKENS).logits


@pytest.mark.parametrize(
    ("name", "targets"), [("llama", ["q_proj", "v_proj", "up_proj"]), ("gpt2", ["c_attn", "c_fc", "mlp.c_proj"])]
)
def test_peft_loads_each_merge_and_gives_the_logits_of_the_merged_weights(name, targets, tiny, capsys):
    def base():
        return hf.AutoModelForCausalLM.from_pretrained(tiny(name))

    common = {"task_type": "CAUSAL_LM", "fan_in_fan_out": name == "gpt2"}
    first = made_by_peft(base(), "a", r=2, lora_alpha=6, target_modules=targets[:2], **common)
    patterns = {"rank_pattern": {targets[2]: 3}, "use_rslora": True}
    second = made_by_peft(base(), "bb", r=5, lora_alpha=2, target_modules=targets[1:], **patterns, **common)
    formulas = {
        "average": lambda x, y: (x + y) / 2,
        "weighted --weights=3,1": lambda x, y: 0.75 * x + 0.25 * y,
        "weighted --weights=1,0": lambda x, y: x,
        "task_arithmetic --weights=-1,0.5": lambda x, y: 0.5 * y - x,
        "slerp --t 1": lambda x, y: y,
        "ties --density 1 --rank 32": lambda x, y: torch.where(x * y > 0, (x + y) / 2, x.where(x.abs() > y.abs(), y)),
        "dare --density 1": lambda x, y: x + y,
        "magmax --rank 32": lambda x, y: x.where(x.abs() > y.abs(), y),
    }
    for number, (options, formula) in enumerate(formulas.items()):
        perdure_says(capsys, "merge", "a", "bb", "--method", *options.split(), "--out", number)
        expected = base()
        for path in first.keys() | second.keys():
            weight = expected.get_submodule(path).weight.data
            weight += formula(*(updates.get(path, 0 * weight) for updates in (first, second)))
        assert_close(logits(peft.PeftModel.from_pretrained(base(), str(number))), logits(expected), 2e-4)


def test_a_classifiers_adapter_merges_with_an_encoders_and_shared_heads_are_averaged(tiny):
    def classifier():
        return hf.AutoModelForSequenceClassification.from_pretrained(tiny("bert"))

    plain = made_by_peft(hf.AutoModel.from_pretrained(tiny("bert")), "a", r=2, target_modules=["query"])
    wrapped = [made_by_peft(classifier(), f, r=2, target_modules=["query"], task_type="SEQ_CLS") for f in ("bb", "ccc")]
    perdure.merge(["a", "bb", "ccc"], "task_arithmetic", "out")
    expected = classifier()
    for path, delta in plain.items():
        expected.bert.get_submodule(path).weight.data += delta + sum(own[f"bert.{path}"] for own in wrapped)
    for name, parameter in expected.classifier.named_parameters():
        parameter.data = (
            sum(load_file(f"{f}/{WEIGHTS}")[f"base_model.model.classifier.{name}"] for f in ("bb", "ccc")) / 2
        )
    assert_close(logits(peft.PeftModel.from_pretrained(classifier(), "out")), logits(expected), 1e-4)


def test_a_convolution_that_only_an_encoders_adapter_has_merges_into_a_classifiers(tiny):
    def classifier():
        return hf.AutoModelForImageClassification.from_pretrained(tiny("resnet"))

    first, second = (f"stages.{stage}.layers.0.layer.1.convolution" for stage in (0, 1))
    plain = made_by_peft(hf.AutoModel.from_pretrained(tiny("resnet")), "a", r=2, target_modules=[first])
    wrapped = made_by_peft(classifier(), "bb", r=2, target_modules=[second])
    perdure.merge(["a", "bb"], "task_arithmetic", "out")
    merged = peft.PeftModel.from_pretrained(classifier(), "out").base_model.model
    for path, delta in ({f"resnet.{path}": delta for path, delta in plain.items()} | wrapped).items():
        assert_close(merged.get_submodule(path).get_delta_weight("default").detach(), delta, 1e-5)


SMALL = [*QUICK, "growth=none", "benchmark.n_tasks=3", "benchmark.scenario=task", "benchmark.max_train_rows=100"]


@pytest.fixture(scope="module")
def separate(tmp_path_factory):
    run = perdure.run([*SMALL, "method=separate", "method.fisher=true", f"out={tmp_path_factory.mktemp('run')}"])
    return Path(run["folder"])


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.sampled(2)
def test_the_method_equals_the_command_on_separate_adapters(rule, separate, capsys):
    adapters = sorted((separate / "adapters").iterdir())
    weights = None if rule in ("average", "slerp") else [0.5, 0.3, 0.8]
    run = perdure.run([*SMALL, "method=merge", f"method.rule={rule}", f"method.weights={json.dumps(weights)}"])
    if rule == "slerp":
        adapters = [perdure.merge(adapters[:2], rule, "two")["folder"], adapters[2]]
    perdure.merge(adapters, rule, "out", weights=weights, t=1 / 3 if rule == "slerp" else None)
    assert_close(deltas(Path(run["folder"], "adapters/03-perm3")), deltas("out"), 1e-5)
    for arguments in ([separate, "--adapter", "out"], [run["folder"]]):
        assert json.loads(perdure_says(capsys, "evaluate", *arguments, "--json"))["scores"] == run["matrix"][-1]


def test_the_method_adds_its_merge_to_what_an_earlier_run_learned():
    first = perdure.run([*SMALL, "benchmark.n_tasks=2", "method=finetune"])
    merged, tuned = (
        perdure.run([f"init_from={first['folder']}", "benchmark.n_tasks=3", *method])["folder"]
        for method in (["method=merge", "method.rule=task_arithmetic", "method.weights=0.25"], [])
    )
    start, end = deltas(Path(tuned, "adapters/02-perm2")), deltas(Path(tuned, "adapters/03-perm3"))
    expected = {path: start[path] + 0.25 * (end[path] - start[path]) for path in start}
    assert_close(deltas(Path(merged, "adapters/03-perm3")), expected, 1e-6)


def test_the_method_averages_a_shared_head_and_keeps_to_its_rank(on_text, warnings):
    settings = ["benchmark.scenario=domain", "train.steps_per_task=3", "method=merge", "method.rank=5"]
    stored = checkpoint(perdure.run([*on_text, *settings])["folder"])
    heads = [weights["heads.0.weight"] for weights in stored["method"]["learned"].values()]
    assert_close(stored["weights"]["heads.0.weight"], sum(heads) / 2, 1e-7)
    assert {len(tensor) for name, tensor in stored["weights"].items() if name.endswith("lora_A")} == {5}
    assert "relative error" in warnings()


def test_the_fisher_merge_weighs_by_the_stored_diagonals_and_says_what_truncation_cost(separate, capsys):
    adapters, top, bottom = sorted((separate / "adapters").iterdir()), 0, 0
    for adapter in adapters:
        fisher = load_file(adapter / "fisher.safetensors")
        g, x = (
            fisher[f"backbone.layers.0/{side}_root"].square().sum(1) + fisher[f"backbone.layers.0/{side}_rest"]
            for side in "gx"
        )
        weight = torch.outer(g, x).double() + 1e-200
        top, bottom = top + weight * deltas(adapter)["layers.0"], bottom + weight
    assert "Truncated" not in perdure_says(capsys, "merge", *adapters, "--method=fisher", "--rank=32", "--out=whole")
    assert_close(deltas("whole")["layers.0"].double(), top / bottom, 1e-4)
    said = perdure_says(capsys, "merge", *adapters, "--method=fisher", "--rank=2", "--out=cut")
    whole, cut = (torch.cat([delta.flatten() for delta in deltas(name).values()]) for name in ("whole", "cut"))
    assert float(re.search(r"relative error (\S+)", said)[1]) == pytest.approx(
        float((whole - cut).norm() / whole.norm()), 1e-3
    )


def edit_json(file, **changes):
    return lambda folder: (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | changes))


def edit_tensors(file, change):
    return lambda folder: save_file(
        {k: change(k, t.clone()) for k, t in load_file(folder / file).items()}, folder / file
    )


def renamed_base(folder):
    for name in "ab":
        (folder.parent / name / "perdure.json").unlink()
        edit_json("adapter_config.json", base_model_name_or_path=name)(folder.parent / name)


@pytest.mark.parametrize(
    ("options", "damage", "message"),
    [
        ("--method=tie", None, "Did you mean 'ties'"),
        ("--method=weighted --weights=1,2,3", None, "3 --weights for 2 adapters"),
        ("--method=weighted --weights=1,x", None, "must be numbers"),
        ("--method=weighted --weights=1,nan", None, "finite"),
        ("--method=weighted --weights=0,0", None, "all zero"),
        ("--method=weighted --weights=1,-1", None, "use task_arithmetic"),
        ("--method=task_arithmetic --weights=1e38,1e39", None, "overflows"),
        ("--method=magmax --weights=1e38,1e39", None, "overflows"),
        ("--method=average --weights=1,2", None, "takes no --weights"),
        ("--method=slerp a", None, "exactly two"),
        ("--method=slerp --t=2", None, "at most 1"),
        ("--method=ties --density=0", None, "above 0"),
        ("--method=average --rank=0", None, "at least 1"),
        ("--method=average nowhere", None, "no LoRA adapter"),
        ("--method=average --out=a", None, "in use"),
        ("--method=average", edit_json("perdure.json", base="other"), "different base models"),
        ("--method=average", renamed_base, "different base models: a and b"),
        ("--method=average", edit_json("perdure.json", scenario="class"), "scenario=class"),
        ("--method=average", edit_json("perdure.json", heads=[{}]), "damaged"),
        ("--method=average", edit_json("perdure.json", format=4), "Upgrade"),
        ("--method=average", edit_json("adapter_config.json", use_dora=True), "use_dora"),
        ("--method=average", edit_json("adapter_config.json", lora_alpha=float("inf")), "alpha inf"),
        ("--method=average", edit_tensors(WEIGHTS, lambda k, t: t[:5] if "lora_B" in k else t), "different models"),
        ("--method=average", edit_tensors(WEIGHTS, lambda k, t: t / 0), "not finite"),
        ("--method=average", edit_tensors("heads.safetensors", lambda k, t: t[:3]), "different shapes"),
        ("--method=average", lambda b: (b / WEIGHTS).write_bytes((b / WEIGHTS).read_bytes()[:-9]), "damaged"),
        ("--method=fisher", lambda b: (b / "fisher.safetensors").unlink(), "has no fisher.safetensors"),
        ("--method=fisher", lambda b: (b / "fisher.safetensors").write_text("x"), "damaged"),
        ("--method=fisher", edit_tensors("fisher.safetensors", lambda k, t: t / 0), "damaged"),
    ],
)
def test_bad_input_exits_2_and_writes_nothing(options, damage, message, separate, capsys):
    for name, adapter in zip("ab", sorted((separate / "adapters").iterdir()), strict=False):
        shutil.copytree(adapter, name)
    if damage:
        damage(Path("b"))
    assert message in perdure_says(capsys, "merge", "a", "b", "--out=out", *options.split(), status=2)
    assert sorted(path.name for path in Path().iterdir()) == ["a", "b"]
