"""L2P and CODA-Prompt against their formulas, written out."""

import json

import pytest
import torch
from torch.nn import functional as F

import perdure
from perdure.adapters.prompts import L2P, CodaPrompt
from perdure.models.hf.model import HuggingFace
from perdure.models.network import DataShape
from support import assert_close, checkpoint, events, perdure_says

pytestmark = pytest.mark.usefixtures("no_report")
TEXTS = {"input_ids": torch.tensor([[2, 7, 9, 11, 3], [2, 8, 3, 0, 0]])}
TEXTS["attention_mask"] = (TEXTS["input_ids"] > 0).long()


def prompted(adapter, folder, kind):
    """The network, and the features that it gave before."""
    torch.manual_seed(0)
    network = HuggingFace(str(folder)).build(DataShape(kind)).eval()
    inputs = TEXTS if kind == "text" else {"pixel_values": torch.randn(2, 3, 8, 8)}
    query = network.features(inputs).detach()
    adapter.apply(network.backbone, [])
    network.take_prompts()
    return network, inputs, query


def test_l2p_puts_the_prompts_with_the_nearest_keys_before_the_input(tiny):
    network, inputs, query = prompted(L2P(pool=6, length=2, top=3, pull=0.5), tiny("bert"), "text")
    with network.one_batch():
        features = network.features(inputs)
    pool, bert, distances = network.prompts, network.backbone, []
    for row, length in enumerate((5, 3)):
        cosines = F.cosine_similarity(query[row], pool.keys)
        best = cosines.argsort(descending=True)[:3]
        embedded = bert.embeddings(inputs["input_ids"][row : row + 1, :length])[0]
        states = torch.cat([*pool.values[best], embedded])
        assert_close(features[row], bert.encoder(states[None]).last_hidden_state[0, :6].mean(0), 1e-5)
        distances.append((1 - cosines[best]).sum())
    assert_close(network.own_losses()[0]["prompt_keys"], 0.5 * torch.stack(distances).mean(), 1e-6)


def test_coda_gives_attention_a_weighted_sum_of_components_as_keys_and_values(tiny):
    adapter = CodaPrompt(pool=6, length=4, layers=[1])
    network, inputs, query = prompted(adapter, tiny("bert"), "text")
    for task in range(2):
        adapter.begin_task(network.backbone, range(task, task + 1), 3)
    features, bert = network.features(inputs), network.backbone
    keys, attention, prompts = network.prompts.trained[0, :4].split([32, 32, 128], -1)
    assert_close(keys @ keys.T, torch.eye(4), 1e-5)
    for row, length in enumerate((5, 3)):
        prefix = sum(F.cosine_similarity(query[row] * attention[m], keys[m], 0) * prompts[m] for m in range(4)).view(
            4, 32
        )
        x, block = (
            bert.encoder.layer[0](bert.embeddings(inputs["input_ids"][row : row + 1, :length]))[0],
            bert.encoder.layer[1],
        )
        own, heads = block.attention.self, []
        q, k, v = own.query(x), torch.cat([prefix[:2], own.key(x)]), torch.cat([prefix[2:], own.value(x)])
        heads = [(q[:, h] @ k[:, h].T / 4).softmax(1) @ v[:, h] for h in (slice(16), slice(16, 32))]
        assert_close(
            features[row], block.feed_forward_chunk(block.attention.output(torch.cat(heads, 1), x)).mean(0), 1e-5
        )


@pytest.mark.parametrize("model", ["vit", "dinov2", "clip", "siglip"])
@pytest.mark.parametrize("adapter", [L2P(), CodaPrompt(layers=[0, 1])])
def test_only_the_prompts_train_and_a_row_does_not_depend_on_its_batch(adapter, model, tiny):
    network, inputs, _ = prompted(adapter, tiny(model), "images")
    network.checkpoint_blocks()
    features = network.features(inputs)
    assert_close(network.features({"pixel_values": inputs["pixel_values"][:1]}), features[:1], 1e-5)
    (features * torch.randn_like(features)).sum().backward()
    moved = [name for name, p in network.named_parameters() if p.grad is not None and p.grad.any()]
    assert moved in (["backbone.prompts.values"], ["backbone.prompts.trained"])


def test_coda_keeps_earlier_components_even_under_weight_decay(on_pictures):
    settings = [*on_pictures, "adapter=coda_prompt", "adapter.layers=[0]", "adapter.pool=6", "adapter.per_task=2"]
    settings += ["method=finetune", "optimizer.weight_decay=1", "benchmark.classes_per_task=2"]
    perdure.run([*settings, "benchmark.n_tasks=1", "out=first"])
    perdure.run(["init_from=first", "benchmark.n_tasks=3", "out=third"])
    first, third = (perdure.load(run).network.prompts for run in ("first", "third"))
    assert third.span.tolist() == [4, 6] and third.kept[:, :2].equal(first.trained[:, :2])
    with pytest.raises(perdure.InputError, match="too few for"):
        perdure.run(["init_from=third", "benchmark.n_tasks=4"])


def test_l2p_in_a_run(on_text, capsys):
    settings = ["adapter=l2p", "method=finetune", "train.steps_per_task=25", "optimizer.lr=0.05", "out=run"]
    settings += ["train.group_by_length=true", "train.equal_steps=false"]  # on this random model, scores vary by batch
    found = perdure.run([*on_text, *settings])
    steps = events("run", "step")[:25]
    assert steps[-1]["prompt_keys"] < steps[0]["prompt_keys"] / 2 and found["matrix"][0][0] > 0.6
    assert {name for name in checkpoint("run")["weights"] if "prompts" in name} == {
        f"backbone.prompts.{n}" for n in ("keys", "values")
    }
    assert json.loads(perdure_says(capsys, "evaluate", "run", "--json"))["scores"] == found["matrix"][-1]
    assert "chooses prompts for each row" in perdure_says(capsys, "export", "run", "--out", "x", status=2)


@pytest.mark.parametrize(
    ("model", "more", "message"),
    [
        ("resnet", ["adapter=l2p"], "Prompts need a transformer"),
        ("swin", ["adapter=l2p"], "Prompts need a transformer|cannot"),
        ("vit", ["adapter=coda_prompt"], "this model has 2 layers"),
        ("vit", ["adapter=l2p", "model.pooling=native"], "model.pooling=mean or cls"),
    ],
)
def test_a_model_that_cannot_take_prompts_is_refused(model, more, message, on_pictures, tiny):
    with pytest.raises(perdure.InputError, match=message):
        perdure.run([*on_pictures, f"model.name={tiny(model)}", "method=finetune", *more])
