import copy
import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import peft
import pytest
import torch
import transformers as hf
from safetensors.torch import save_file
from torch import nn

from perdure import InputError
from perdure.lora import Adapters, inject
from perdure.lora.peft_format import CONFIG_FILE, WEIGHTS_FILE, Update, peft_files
from support import assert_close

X = torch.linspace(-1, 1, 16).view(2, 8)


def stack():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)).eval()


def written(name, paths, rank=2, width=8, scale=0.5):
    """Writes an adapter, and returns the model that it stands for."""
    updates = {path: Update(torch.randn(rank, width), torch.randn(8, rank) * scale, 1.0) for path in paths}
    config, tensors = peft_files(updates, None)
    Path(name).mkdir()
    Path(name, CONFIG_FILE).write_text(json.dumps(config))
    save_file(tensors, Path(name, WEIGHTS_FILE))
    with torch.random.fork_rng():
        model = stack()
    for path, (a, b, _) in updates.items() if width == 8 and name != "unknown" else ():
        model.get_submodule(path).weight.data += b @ a
    return model


@pytest.fixture
def served():
    model = stack()
    expected = {None: model(X), "a": written("a", "024")(X), "b": written("b", "04", rank=3)(X)}
    adapters = Adapters(model)
    for name in "ab":
        adapters.add(name, name)
    return model, adapters, expected


def test_add_activate_disable_roll_back_and_remove(served):
    model, adapters, expected = served

    def serves(name):
        assert adapters.active == name
        assert_close(model(X), expected[name], 1e-5)

    serves(None)
    for action, name in (
        ("activate a", "a"),
        ("merge", "a"),
        ("activate b", "b"),
        ("rollback", "a"),
        ("disable", None),
    ):
        getattr(adapters, action.split()[0])(*action.split()[1:])
        serves(name)
    assert_close(model.state_dict(), stack().state_dict())
    adapters.rollback()
    serves("a")
    adapters.activate("b")
    adapters.remove("a")
    assert adapters.names == ["b"]
    for refused, message in (
        (adapters.rollback, "nothing to roll back to"),
        (lambda: adapters.remove("b"), "is serving"),
        (lambda: adapters.activate("a"), "no adapter 'a'"),
        (lambda: adapters.add("b", "a"), "already"),
        (lambda: Adapters(model), "managed already"),
    ):
        with pytest.raises(InputError, match=message):
            refused()
    with adapters.pinned(), pytest.raises(RuntimeError, match="cannot change"):
        adapters.disable()
    twin = copy.deepcopy(model)
    adapters.disable()
    assert_close(twin(X), expected["b"], 1e-5)


def test_a_bad_standby_leaves_the_active_adapter_serving(served):
    model, adapters, expected = served
    adapters.activate("a")
    adapters.merge()
    before, seen = model(X), []
    written("narrow", "0", width=7), written("nan", "0", scale=torch.nan), written("unknown", ["9"])
    for source, check, message in (
        ("narrow", None, "another model"),
        ("nan", None, "not finite"),
        ("unknown", None, "does not use"),
        ("missing", None, "no LoRA adapter"),
        ({"0.lora_A": torch.ones(9)}, None, "shape"),
        ("b", lambda trial: seen.extend([trial(X), model(X)]) or False, "failed its check"),
        ("b", lambda trial: trial(X[:, :3]), "failed its check: RuntimeError"),
    ):
        with pytest.raises(InputError, match=message):
            adapters.add("standby", source, check)
        assert (adapters.names, adapters.active) == (["a", "b"], "a")
        assert_close(model(X), before)
    assert_close(seen, [expected["b"], before], 1e-5)


def test_ten_thousand_predictions_during_a_thousand_swaps_are_each_of_one_adapter(served):
    model, adapters, _ = served
    outputs = set()
    for name in "ab":
        adapters.activate(name)
        outputs.add(tuple(model(X).flatten().tolist()))
    turns = threading.Semaphore(0)

    @torch.no_grad()
    def predict(_):
        turns.release()
        return tuple(model(X).flatten().tolist())

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            found = pool.map(predict, range(10_000))
            for swap in range(1000):
                for _ in range(10):  # so that the swaps are spread over all of the predictions
                    assert turns.acquire(timeout=60)
                adapters.activate("ab"[swap % 2])
            assert set(found) == outputs
    finally:
        sys.setswitchinterval(interval)


def test_a_swap_waits_for_a_pass_that_is_half_way(served):
    model, adapters, expected = served
    adapters.activate("a")
    swap = threading.Thread(target=adapters.activate, args=["b"])
    with model[1].register_forward_hook(lambda *_: (swap.start(), swap.join(0.2))[1]):
        assert_close(model(X), expected["a"], 1e-5)
    swap.join()
    assert_close(model(X), expected["b"], 1e-5)


def test_a_thousand_merges_in_bf16_leave_the_base_as_it_was(served):
    model, adapters, expected = served
    base = copy.deepcopy(model.bfloat16().state_dict())
    adapters.activate("a")
    for _ in range(1000):
        adapters.merge()
        merged = model[0].base.weight.clone()
        adapters.unmerge()
    assert not torch.equal(merged, base["0.weight"])
    assert_close(model(X.bfloat16()).float(), expected["a"], 0.1)
    adapters.disable()
    assert_close(model.state_dict(), base)


def test_layers_that_are_there_become_the_default_and_a_new_adapter_trains_apart():
    model = stack()
    inject(model, "0")["0"].set_B(torch.ones(8, 8))
    before, adapters = model(X), Adapters(model)
    layers = adapters.new("second", ["0", "2"], rank=2)
    adapters.activate("second")
    assert_close(model(X), stack()(X))
    model(X).sum().backward()
    assert all(layer.lora_B.grad.any() for layer in layers.values())
    adapters.activate("default")
    assert_close(model(X), before)


def test_pefts_classifiers_swap_with_their_heads(tiny):
    def base():
        torch.manual_seed(0)
        return hf.AutoModelForSequenceClassification.from_pretrained(tiny("bert"))

    tokens, model = torch.tensor([[5, 9, 14, 7]]), base()
    adapters, expected = Adapters(model), {}
    for seed, name in enumerate(["query", "value"]):
        theirs = peft.get_peft_model(
            base(), peft.LoraConfig(target_modules=[name], task_type="SEQ_CLS", init_lora_weights=False)
        )
        theirs.classifier.modules_to_save["default"].weight.data += torch.randn(2, 32) + seed
        theirs.save_pretrained(name)
        expected[name] = theirs.eval()(tokens).logits
        adapters.add(name, name)
        adapters.activate(name)
    for name in expected:
        adapters.activate(name)
        assert_close(model(tokens).logits, expected[name], 1e-4)
    adapters.disable()
    assert_close(model(tokens).logits, base()(tokens).logits)


def test_a_language_model_generates_as_peft_does(tiny):
    ours, base = (hf.AutoModelForCausalLM.from_pretrained(tiny("llama")) for _ in range(2))
    theirs = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False))
    theirs.save_pretrained("adapter")
    adapters = Adapters(ours)
    adapters.add("theirs", "adapter", check=lambda trial: trial(torch.tensor([[5]])).logits.isfinite().all())
    adapters.activate("theirs")
    options = {"input_ids": torch.tensor([[0, 5, 9]]), "attention_mask": torch.tensor([[0, 1, 1]]), "max_new_tokens": 6}
    assert torch.equal(ours.generate(**options), theirs.generate(**options))
