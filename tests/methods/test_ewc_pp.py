import pytest
import torch
from lightning.pytorch import Trainer
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import perdure
from perdure.fisher.signals import Likelihoods
from perdure.lightning.guard_callback import Guard
from perdure.lightning.learner import Learner
from perdure.lightning.trainer import quiet_lightning
from perdure.methods.ewc import EWC
from perdure.methods.ewc_pp import EWCPlusPlus
from perdure.tasks.kinds.base import Classification, Regression
from support import QUICK, assert_close, checkpoint, events


class Logistic(Learner):
    """Someone's own module, in their own Trainer. It does not move, so its Fisher has a closed form."""

    def __init__(self):
        super().__init__()
        self.network = nn.Linear(3, 4)

    def log_likelihoods(self, batch, sampled):
        logits = self.network(batch[0])
        labels = Classification().sample(logits.detach(), batch[1]) if sampled else batch[1]
        return Likelihoods(-nn.functional.cross_entropy(logits, labels, reduction="none"))

    def training_step(self, batch, index):
        return self.total_loss(-self.log_likelihoods(batch, False).values.mean(), len(batch[0]))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0)


def fit(method, rows, batch_size):
    torch.manual_seed(0)
    module, x, y = Logistic(), torch.randn(rows, 3), torch.randint(4, (rows,))
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    with quiet_lightning():
        trainer = Trainer(accelerator="cpu", max_epochs=1, callbacks=[method, Guard()], **quiet)
        trainer.fit(module, DataLoader(TensorDataset(x, y), batch_size))
    method.on_task_end(module)
    return module.network(x).softmax(-1).detach(), x, y


def test_the_fisher_is_a_bias_corrected_moving_average_of_every_nth_step():
    method = EWCPlusPlus(space="factors", labels="observed", decay=0.9, every=3)
    p, x, y = fit(method, rows=40, batch_size=4)
    per_example = torch.einsum("no,ni->noi", nn.functional.one_hot(y, 4) - p, x).square()
    average, keep = 0, 0.9**4
    for batch in per_example.split(4)[::3]:
        average = keep * average + (1 - keep) * batch.mean(0)
    torch.testing.assert_close(method.elastic.fisher["weight/diagonal"], average / (1 - keep**4))


def test_sampled_labels_give_the_true_fisher():
    method = EWCPlusPlus(space="factors", decay=1, every=1)
    p, x, _ = fit(method, rows=40_000, batch_size=10_000)
    expected = (p * (1 - p)).T @ x.square() / len(x)
    torch.testing.assert_close(method.elastic.fisher["weight/diagonal"], expected, rtol=0.06, atol=0)


def test_regression_samples_have_the_fisher_of_a_unit_gaussian():
    torch.manual_seed(0)
    outputs, kind = torch.randn(20_000, 2, requires_grad=True), Regression()
    kind.log_likelihoods(outputs, kind.sample(outputs.detach(), outputs)).sum().backward()
    torch.testing.assert_close(outputs.grad.square().mean(0), torch.ones(2), rtol=0.05, atol=0)


def test_at_strength_zero_it_is_fine_tuning_to_the_bit(on_text):
    # With dropout, so measuring must not disturb the random numbers of training.
    plain, idle = (perdure.run([*on_text, "train.epochs=2", o]) for o in ("method=finetune", "method.strength=0"))
    assert_close(checkpoint(idle["folder"])["weights"], checkpoint(plain["folder"])["weights"])


@pytest.mark.parametrize(
    "setting", ["method.space=kronecker", "method.space=product", "method.space=factors", "adapter=none"]
)
def test_it_forgets_less_than_fine_tuning_and_logs_its_penalty_apart(setting):
    common = [*QUICK, "growth=none", "model.hidden=[64]", "model.pretrain_steps=200", "train.steps_per_task=150"]
    common += ["optimizer.lr=1e-2", setting if setting.startswith("adapter") else "adapter.rank=16"]
    plain, protected = perdure.run([*common, "method=finetune"]), perdure.run([*common, setting])
    assert protected["metrics"]["forgetting"] < plain["metrics"]["forgetting"] - 0.1
    steps, plain_steps = events(protected["folder"], "step"), events(plain["folder"], "step")
    assert all(step["penalty"] == 0 for step in steps[:151])
    assert all(step["penalty"] > 0 for step in steps[151:])
    # The first step of task 2 has no penalty gradient, so the second starts from the same weights.
    assert steps[151]["loss"] == pytest.approx(plain_steps[151]["loss"])


def consolidated(method, x, forget=False):
    """After one epoch in batches of four."""
    torch.manual_seed(0)
    module, y = Logistic(), torch.arange(len(x)) % 4
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    with quiet_lightning():
        trainer = Trainer(accelerator="cpu", max_epochs=1, callbacks=[method, Guard()], **quiet)
        trainer.fit(module, DataLoader(TensorDataset(x, y), 4))
    if forget:  # as a growth does
        method.running = {}
    method.on_task_end(module)
    errors = nn.functional.one_hot(y, 4) - module.network(x).softmax(-1).detach()
    return method.elastic.fisher["weight/diagonal"], torch.einsum("no,ni->noi", errors, x).square()


def test_a_task_that_ends_with_an_empty_average_gets_its_fisher_from_a_pass():
    fisher, per_example = consolidated(EWCPlusPlus(space="factors", labels="observed"), torch.randn(12, 3), forget=True)
    torch.testing.assert_close(fisher, per_example.mean(0))


def test_one_row_that_is_not_finite_costs_the_fisher_only_its_batch():
    x = torch.randn(12, 3)
    x[0] = torch.nan
    fisher, per_example = consolidated(EWC(space="factors", labels="observed"), x)
    torch.testing.assert_close(fisher, per_example[4:].mean(0))
    with pytest.raises(perdure.RunError, match="not finite on any batch"):
        consolidated(EWC(space="factors", labels="observed"), x[:4])


def test_fp16_is_refused():
    with quiet_lightning(), pytest.raises(perdure.InputError, match="bf16-mixed"):
        trainer = Trainer(accelerator="cpu", precision="16-true", logger=False, callbacks=[Guard()], max_epochs=1)
        trainer.fit(Logistic(), DataLoader(TensorDataset(torch.zeros(4, 3), torch.arange(4))))
