"""Part way through a task, each LoRA layer gives back the lent ranks that the task has not needed."""

import math
from collections import Counter
from collections.abc import Mapping
from functools import cache

from torch import Tensor, nn

from perdure.distributed import ranks
from perdure.fisher.elastic import ElasticWeights, factor_names
from perdure.growth.callback import PlateauGrowth
from perdure.growth.lent_ranks import Loan, SortedUpdate, cheapest_count, enough_of
from perdure.growth.rank import size_of_a_rank, training_layers
from perdure.lora import LoRALayer, lora_layers
from perdure.method_api.penalty import measure_fisher
from perdure.recording.growth_record import Event, GrowthRecord
from perdure.state.run_state import RunState
from perdure.trials.growth_trials import judged_rows

#: Lent ranks are given back after this share of the task's steps.
_SHARE_OF_A_LOAN = 0.65
_FISHER_ROWS = 64
_DIRECTIONS, _SHRINKAGE = 32, 0.1  # of its factors
#: A rank is kept if it lowers the validation loss by more than its price. That of all lent ranks together is this
#: share of what the task has learned so far.
_PRICE = 0.15
_FIRST_GUESS = 0.95  # the search begins with the ranks that have this share of all worth


def new_loan(run: RunState, first_loss: float, event: Event) -> Loan:
    """Before the layers grow. `first_loss` is the task's validation loss now."""
    first_b = {path: layer.lora_B.detach().clone() for path, layer in training_layers(run.network).items()}
    chance = run.context.chance_loss() or math.inf  # regression has none
    return Loan(first_b, min(first_loss, chance), round(_SHARE_OF_A_LOAN * run.context.budget), event)


def take_back_spare_ranks(run: RunState) -> None:
    """End the loan. The task's remaining steps mend what the cut has cost. Every process must call it."""
    loan, run.loan = run.loan, None
    assert loan is not None
    if run.config.train.restore_best:
        run.roll_back()
    run.best.reset()  # its weights have the lent ranks
    context, layers = run.context, lora_layers(run.network)
    updates = _sorted_updates(run, loan.first_b)
    kept = _ranks_to_keep(run, updates, loan.first_loss) if updates else Counter[str]()
    for path, first_b in loan.first_b.items():
        layer, old_rank = layers[path], first_b.shape[1]
        if path in updates:
            _set_factors(layer, *updates[path].factors(kept[path]))
        elif not layer.lora_B[:, old_rank:].any():  # no gradient has reached it
            _set_factors(layer, layer.lora_A[:old_rank], layer.lora_B[:, :old_rank])
    context.new_optimizer(context.moments())  # of which new parameters have none
    if run.config.train.restore_best:  # the remaining steps may only make it worse
        run.best.on_validation_loss(context, context.validation_loss(), context.budget - context.task_step)
    gained = {path: layers[path].rank - first_b.shape[1] for path, first_b in loan.first_b.items()}
    added = {path: count for path, count in gained.items() if count}
    if not added:
        assert isinstance(run.config.growth, PlateauGrowth)
        run.config.growth.count_growth(-1)
    GrowthRecord(run.recorder).loan_ended(loan.event, added)


def _set_factors(layer: LoRALayer, a: Tensor, b: Tensor) -> None:
    """The first process's, on all."""
    layer.lora_A, layer.lora_B = (
        nn.Parameter(ranks.from_first(new.detach().cpu()).to(old, copy=True).contiguous(), old.requires_grad)
        for new, old in ((a, layer.lora_A), (b, layer.lora_B))
    )


def _sorted_updates(run: RunState, first_b: Mapping[str, Tensor]) -> dict[str, SortedUpdate]:
    """Of the layers that have a Kronecker Fisher. The sample may miss an expert, or a model read a layer's weight."""
    context, layers = run.context, lora_layers(run.network)
    batches = context.task_batches(_FISHER_ROWS)
    sums = measure_fisher(context, batches, "kronecker", sampled=True, directions=_DIRECTIONS)
    fisher = ElasticWeights.of_task(run.network, sums, _DIRECTIONS, _SHRINKAGE)
    updates = {}
    for path, b in first_b.items():
        if f"{path}/g_root" not in fisher.fisher:
            continue
        layer = layers[path]
        g, x = fisher.covariance(path, "g").scaled(layer.scale**2), fisher.covariance(path, "x")
        if g.diagonal().any() and x.diagonal().any():  # or even the earlier tasks' update would look worthless
            updates[path] = SortedUpdate(layer.lora_A.detach(), layer.lora_B.detach(), b.to(context.device), g, x)
    return updates


def _ranks_to_keep(run: RunState, updates: Mapping[str, SortedUpdate], first_loss: float) -> Counter[str]:
    """By layer. The Fisher orders the ranks of all layers, and the validation loss says where to cut that order."""
    context, layers, rows = run.context, lora_layers(run.network), judged_rows(run.context)
    sizes = {path: size_of_a_rank(layers[path]) for path in updates}
    lent = sum(size * (layers[path].rank - updates[path].old_rank) for path, size in sizes.items())
    offers = [(worth, path) for path, update in updates.items() for worth in update.worth.tolist()]
    offers = ranks.from_first(sorted(offers, key=lambda offer: -offer[0] / sizes[offer[1]]))
    order = [path for _, path in offers]

    @cache
    def loss_with(count: int) -> float:
        kept, factors = Counter(order[:count]), dict[str, Tensor]()
        for path, update in updates.items():
            factors |= zip(factor_names(path), update.factors(kept[path]), strict=True)
        with context.borrowed_weights(factors):
            return float(context.validation_loss_shares(rows).sum())

    # The Fisher of a confident model can put nearly all worth on far too few ranks. Near those the loss is flat.
    guess, uncut = enough_of([worth for worth, _ in offers], _FIRST_GUESS), loss_with(len(order))
    while guess < len(order) and loss_with(guess) > uncut + _PRICE * max(first_loss - uncut, 0.0):
        guess = min(2 * guess, len(order))
    price = _PRICE * max(first_loss - loss_with(guess), 0.0) / lent

    def cost(count: int) -> float:
        return loss_with(count) + price * sum(sizes[path] for path in order[:count])

    best = cheapest_count(cost, guess, len(order))
    return Counter(order[:best]) if loss_with(0) > cost(best) else Counter()
