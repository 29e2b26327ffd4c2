"""`fit_task`, with every method and every growth, on modules that know nothing of perdure's own."""

import copy
import pickle
from functools import partial

import pytest
import torch
import transformers
from lightning.pytorch import Callback, LightningDataModule, Trainer
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from perdure import InputError, callbacks
from perdure.callbacks import (
    Combined,
    DepthGrowth,
    EWCPlusPlus,
    Guard,
    Learner,
    Likelihoods,
    Method,
    RankGrowth,
    WidthGrowth,
    fit_task,
)
from perdure.lightning.step_callback import context_of
from perdure.lightning.trainer import quiet_lightning
from perdure.lora import inject
from perdure.methods.icarl import ICaRL
from support import assert_close

METHODS = {
    "ewc_pp": partial(EWCPlusPlus, strength=20, every=2),
    "ewc": partial(callbacks.EWC, strength=20),
    "online_ewc": partial(callbacks.OnlineEWC, strength=20),
    "si": partial(callbacks.SynapticIntelligence, strength=5),
    "lwf": partial(callbacks.LearningWithoutForgetting, strength=0.5),
    "replay": callbacks.Replay,
    "der_pp": callbacks.DarkReplay,
    "ewc_pp+lwf": lambda: Combined(ewc_pp=METHODS["ewc_pp"](), lwf=METHODS["lwf"]()),
    "separate": callbacks.Separate,
    "agem": callbacks.AveragedGEM,
    "gpm": callbacks.GradientProjectionMemory,
    "inflora": callbacks.InterferenceFreeLoRA,
    "ewc_lora": callbacks.EWCLoRA,
    "sd_lora": callbacks.MagnitudeDirectionLoRA,
    "n_lora": callbacks.NonCollidingLoRA,
    "ella": callbacks.ELLA,
    "merge": callbacks.Merge,
    "olora": callbacks.OrthogonalLoRA,
    "frozen": callbacks.Frozen,
    "joint": callbacks.Joint,
}
GROWTHS = {"rank": RankGrowth, "depth": DepthGrowth, "width": WidthGrowth}
AT_ONCE = {"patience": 1, "cooldown": 0, "min_delta": 1e9, "max_events_per_task": 1, "min_steps_left": 1}


class Own(Learner):
    def __init__(self, network=None):
        super().__init__()
        torch.manual_seed(0)
        self.network = network or nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
        inject(self.network, ["query", "value"] if network else ["0", "2"], rank=8, alpha=16)

    def logits(self, x):
        return getattr(outputs := self.network(x), "logits", outputs)

    def log_likelihoods(self, batch, sampled):
        model = torch.distributions.Categorical(logits=self.logits(batch[0]))
        return Likelihoods(model.log_prob(model.sample() if sampled else batch[1]))

    def training_step(self, batch, index):
        return self.total_loss(-self.log_likelihoods(batch, False).values.mean(), len(batch[0]))

    def validation_step(self, batch, index):
        self.log("val_loss", -self.log_likelihoods(batch, False).values.mean())

    def configure_optimizers(self):
        return torch.optim.Adam([p for p in self.parameters() if p.requires_grad], 1e-2)


def digits(task, rows):
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    order = torch.randperm(64, generator=torch.Generator().manual_seed(task))
    return images[:rows, order].float() / 16, labels[:rows]


def fit(learner, rows, steps=8, make=partial, callbacks=(), **parts):
    loader = DataLoader(TensorDataset(*rows), batch_size=32)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "accelerator": "cpu"}
    trainer = make(Trainer, callbacks=callbacks, enable_model_summary=False, num_sanity_val_steps=0, **quiet)
    with quiet_lightning():
        return fit_task(learner, loader, loader if "growth" in parts else None, steps=steps, trainer=trainer, **parts)


def accuracies(method, **parts):
    learner, tasks = Own(), [digits(task, 320) for task in range(2)]
    for rows in tasks:
        fit(learner, rows, 80, method=method, guard=Guard(), **parts)
    found = []
    for number, (x, labels) in enumerate(tasks, 1):
        with method.serving(learner, f"task {number}"):
            found.append((learner.logits(x).argmax(-1) == labels).float().mean().item())
    return found


@pytest.fixture(scope="module")
def unprotected():
    return accuracies(Method())[0]


@pytest.mark.parametrize("name", list(METHODS)[:9])
def test_it_keeps_the_first_task_better_than_fine_tuning(name, unprotected):
    first, second = accuracies(METHODS[name]())
    assert first > unprotected + 0.05 and second > 0.5


@pytest.mark.parametrize("kind", GROWTHS)
def test_growth_keeps_to_the_limit_on_parameters(kind):
    def size_after(limit):
        learner = Own()
        fit(learner, digits(0, 32), 4, growth=GROWTHS[kind](**AT_ONCE, max_parameters=limit))
        return sum(parameter.numel() for parameter in learner.parameters())

    grown = size_after(None)
    assert size_after(grown) == grown > size_after(grown - 1) == sum(p.numel() for p in Own().parameters())


def test_any_method_may_rehearse(unprotected):
    assert accuracies(Method(), replay_size=100)[0] > unprotected + 0.1


class Outputs(Callback):
    """Those of the best weights of each fit, and those with which each fit starts."""

    def __init__(self, x):
        self.x, self.validated, self.started = x, [], []

    def on_train_start(self, trainer, learner):
        self.started.append(self._now(learner))
        self.validated.append([])

    def on_validation_end(self, trainer, learner):
        self.validated[-1].append(self._now(learner))

    @torch.no_grad()
    def _now(self, learner):
        return learner.logits(self.x)


@pytest.mark.parametrize("kind", GROWTHS)
@pytest.mark.parametrize("name", METHODS)
@pytest.mark.sampled(2)
def test_every_method_grows_from_its_best_weights_or_is_refused(name, kind):
    learner, method, growth = Own(), METHODS[name](), GROWTHS[kind](**AT_ONCE)
    if name in ("separate", "merge", "frozen", "gpm", "inflora", "ewc_lora") and kind != "rank":
        with pytest.raises(InputError, match=f"cannot work with growth in {kind}"):
            fit(learner, digits(0, 64), method=method, growth=growth)
        return
    for task in range(2):
        rows = digits(task, 64)
        outputs = Outputs(rows[0])
        assert fit(learner, rows, callbacks=[outputs], method=method, growth=growth) == 1
        assert any(torch.allclose(outputs.started[1], before, atol=1e-5) for before in outputs.validated[0])
    added = {term for term, value in learner.step.mean_terms.items() if value > 0}
    expected = {"replay": {"replay"}, "der_pp": {"replay", "logits"}, "ewc_pp+lwf": {"ewc_pp/penalty", "lwf/penalty"}}
    assert added == expected.get(name, {"penalty"} if method.regulariser else set())


def test_a_method_that_needs_classes_is_refused():
    with pytest.raises(InputError, match="ICaRL needs the classes of rows"):
        fit(Own(), digits(0, 64), method=ICaRL())


def test_a_transformer_of_ones_own_grows_in_depth(tiny_bert):
    learner = Own(transformers.AutoModelForSequenceClassification.from_pretrained(tiny_bert))
    method, growth = METHODS["ewc_pp+lwf"](), DepthGrowth(**AT_ONCE)
    for _ in range(2):
        fit(learner, (torch.randint(5, 20, (64, 6)), torch.arange(64) % 2), method=method, growth=growth)
    assert len(learner.network.bert.encoder.layer) == 4
    assert min(learner.step.mean_terms.values()) > 0


class Counter(Callback):
    batches = 0

    def on_train_batch_end(self, *_):
        self.batches += 1


def ignoring_ours(kind, **settings):
    return lambda max_steps, callbacks: kind(max_steps=max_steps, **settings)


@pytest.mark.parametrize("make", [partial, ignoring_ours])
def test_it_runs_the_users_callbacks_and_its_own(make):
    counter, method = Counter(), EWCPlusPlus(space="factors", every=1)
    fit(Own(), digits(0, 64), 8, make, [counter], method=method)
    assert counter.batches == 8 and method.elastic.fisher


def test_it_tells_the_method_of_growth_and_prepares_it_once():
    class Listener(Method):
        def __init__(self):
            self.heard = []

        def prepare(self, network):
            self.heard.append("prepare")

        def after_growth(self, context, change):
            self.heard += [network.weight.shape for network in map(context.network.get_submodule, change.inserted)]

    learner, method, growth = Own(), Listener(), DepthGrowth(**AT_ONCE)
    assert [fit(learner, digits(0, 64), method=method, growth=growth) for _ in range(2)] == [1, 1]
    assert method.heard == ["prepare", (64, 64), (64, 64)]


def test_without_fit_task_a_method_that_rehearses_is_refused():
    trainer = Trainer(max_steps=1, callbacks=[callbacks.Replay()], logger=False, enable_checkpointing=False)
    with quiet_lightning(), pytest.raises(InputError, match="needs a replay buffer"):
        trainer.fit(Own(), DataLoader(TensorDataset(*digits(0, 8))))


def test_two_methods_as_callbacks_each_keep_their_penalty():
    learner, methods = Own(), [METHODS["ewc_pp"](), METHODS["si"]()]
    for task in range(2):
        fit(learner, digits(task, 64), callbacks=methods[1:], method=methods[0])
        methods[1].on_task_end(learner)
    first, second = learner.step.mean_terms.values()
    assert 0 < first != second > 0


class Normalising(Own):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        return [batch[0] / 16, batch[1]]


@pytest.mark.parametrize("name", ["online_ewc", "replay", "der_pp"])
def test_passes_and_stored_rows_meet_the_modules_transfer_hooks_once(name):
    weights = []
    for kind, scale in ((Own, 1), (Normalising, 16)):
        learner, method = kind(), METHODS[name]()
        for x, labels in (digits(task, 64) for task in range(2)):
            fit(learner, (x * scale, labels), method=method)
        weights.append(learner.state_dict())
    assert_close(*weights)


class Halved(Own):
    def training_step(self, batch, index):
        return self.total_loss(Own.mean_loss_of(self, batch) / 2, len(batch[0]))


class SaysSo(Halved):
    def mean_loss_of(self, batch):
        return super().mean_loss_of(batch) / 2


def test_stored_rows_are_rehearsed_on_the_scale_of_the_modules_own_loss():
    rows, learner, method = digits(0, 32), SaysSo(), callbacks.Replay()
    with pytest.raises(InputError, match="Give Halved mean_loss_of"):
        fit(Halved(), rows, method=callbacks.Replay())
    for _ in range(2):
        fit(learner, rows, method=method)
    assert learner.step.mean_terms["replay"] == pytest.approx(learner.step.task_loss[0], rel=1e-4)


def test_stored_rows_go_through_their_own_tasks_head():
    class Noting(Own):
        def log_likelihoods(self, batch, sampled):
            met.add((self.task_name, *batch[1].unique().tolist()))
            return super().log_likelihoods(batch, sampled)

    met, learner, method = set(), Noting(), callbacks.DarkReplay()
    for label, learner.task_name in enumerate("ab"):
        fit(learner, (digits(label, 32)[0], torch.full((32,), label)), method=method)
    assert (met, learner.task_name) == ({("a", 0), ("b", 1)}, "b")


class Digits(LightningDataModule):
    def __init__(self, rows):
        super().__init__()
        self.rows = rows

    def setup(self, stage):
        self.data = TensorDataset(*digits(0, self.rows))

    def train_dataloader(self):
        return DataLoader(self.data, batch_size=32)

    val_dataloader = train_dataloader


@pytest.mark.parametrize("as_module", [False, True])
def test_a_pass_at_either_end_of_a_task_is_over_that_task(as_module):
    class Counting(Method):
        def begin_task(self, context):
            seen.append((context.task_step, sum(len(batch[0]) for batch in context.task_batches())))

        end_task = begin_task

    seen, learner, parts = [], Own(), {"method": Counting(), "growth": RankGrowth(**AT_ONCE)}
    trainer = partial(Trainer, logger=False, enable_checkpointing=False, enable_progress_bar=False)
    for rows in (40, 70):
        with quiet_lightning():
            grown = fit_task(learner, Digits(rows), steps=8, trainer=trainer, **parts) if as_module else None
        assert (grown or fit(learner, digits(0, rows), **parts)) == 1
    assert seen == [(0, 40), (8, 40), (0, 70), (8, 70)]


def test_an_iterator_is_refused_where_the_rows_are_read_again():
    with pytest.raises(InputError, match="iterator is used up"):
        fit_task(Own(), iter([digits(0, 8)]), steps=1, method=callbacks.Replay())


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
def test_a_copy_of_the_module_takes_no_trainer_along_and_learns_on_by_itself(duplicate):
    class Uncopyable(Callback):
        def __reduce__(self):
            raise TypeError

    learner, method = Own(), callbacks.Replay()
    for task, learner.task_name in enumerate("ab"):
        fit(learner, digits(task, 32), callbacks=[Uncopyable()], method=method)
    twin = duplicate(learner)
    assert_close(twin.state_dict(), learner.state_dict())
    twin.task_name = "c"
    fit(twin, digits(2, 32), method=method)
    assert {entry["row"][0] for entry in context_of(twin).buffer.kept.values()} == {"a", "b", "c"}


class ThreeUses(nn.Module):
    """One layer is called, one has only its weight read, as in `nn.MultiheadAttention`, and one waits for task 2."""

    def __init__(self):
        super().__init__()
        self.called, self.read, self.later = nn.Linear(64, 10), nn.Linear(64, 10), nn.Linear(64, 10)
        self.uses_later = False

    def forward(self, x):
        return self.called(x) + x @ self.read.weight.T + (self.later(x) if self.uses_later else 0)


def test_gpm_holds_a_layer_whose_inputs_it_cannot_see_and_not_one_that_was_unused():
    learner, method = Own(), METHODS["gpm"](threshold=0.8)
    learner.network = network = ThreeUses()
    layers = inject(network, ["called", "read", "later"], rank=4)
    fit(learner, digits(0, 64), method=method)
    before, network.uses_later = {name: getattr(network, name).delta_weight().detach() for name in layers}, True
    fit(learner, digits(1, 64), method=method)
    moved = {name for name in layers if not getattr(network, name).delta_weight().allclose(before[name], atol=1e-7)}
    assert before["read"].any() and moved == {"called", "later"}
