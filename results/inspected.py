"""EWC++ that, when its second task ends, holds its Kronecker penalty against what really happened to the first task.

It keeps rows of the first task for this alone, and trains exactly as `ewc_pp` does.
"""

from contextlib import ExitStack
from dataclasses import dataclass

import torch
from torch.nn import functional as F

from perdure.callbacks import EWCPlusPlus
from perdure.fisher import penalties
from perdure.fisher.signals import catch_signals, evaluation_mode
from perdure.lora import lora_layers

ROWS = 300
SMALL = 0.1  # of the change, at which the divergence is still quadratic


@dataclass(eq=False)
class Inspected(EWCPlusPlus):
    def end_task(self, context):
        if context.task_index == 1:
            with torch.random.fork_rng(), evaluation_mode(context.network):
                self._report(context)
        super().end_task(context)
        if context.task_index == 0:
            self._batches_of_first = list(context.task_batches(ROWS))
            self._first = {name: weight.detach().clone() for name, weight in context.trained_weights().items()}

    def _report(self, context):
        layers, stored = lora_layers(context.network), self.elastic.terms[0]
        now = {path: layer.delta_weight().detach() for path, layer in layers.items()}
        with context.borrowed_weights(self._first):
            changes = {path: now[path] - layer.delta_weight() for path, layer in layers.items()}
            exact = self._exact_factors(context, layers)
            for kind in [*dict.fromkeys(path.rpartition(".")[2] for path in layers), "all"]:
                own = {path: change for path, change in changes.items() if kind in ("all", path.rpartition(".")[2])}
                kept = {path: [stored.covariance(path, side) for side in "gx"] for path in own}
                figures = {
                    "penalty": sum(penalties.dense_kronecker_penalty(own[p], *kept[p]) for p in own) / 2,
                    "uncut": sum((exact[p][0] @ own[p] @ exact[p][1] * own[p]).sum() for p in own) / 2,
                    "fisher": self._divergence(context, layers, own, SMALL) / SMALL**2,
                    "divergence": self._divergence(context, layers, own, 1),
                    "held_of_G": sum(_share_in_directions(g) for g, _ in kept.values()) / len(own),
                    "held_of_X": sum(_share_in_directions(x) for _, x in kept.values()) / len(own),
                }
                for name, value in figures.items():
                    context.log(f"{kind}/{name}", float(value))

    def _exact_factors(self, context, layers):
        """For each layer the whole G and X, measured on the model as the first task left it."""
        sums, examples = {}, 0

        def take(path, signals):
            g, x = signals.g.flatten(0, 1), signals.x.flatten(0, 1)
            found = g.T @ g, x.T @ x, signals.tokens
            sums[path] = [old + new for old, new in zip(sums.get(path, (0, 0, 0)), found, strict=True)]

        for batch in self._batches_of_first:
            examples += catch_signals(
                context.network, lambda b=batch: context.log_likelihoods(b, True), layers, {}, take
            )[0]
        return {path: (g / examples, x / tokens) for path, (g, x, tokens) in sums.items()}

    def _divergence(self, context, layers, changes, share):
        """KL(before ‖ after) of a row's answer in nats, if these layers alone take this share of their change."""

        def log_probabilities():
            return [rows.log_softmax(-1) for batch in self._batches_of_first for rows in context.logits(batch)]

        before = log_probabilities()
        with ExitStack() as hooks:
            for path, change in changes.items():
                hook = layers[path].register_forward_hook(lambda _, x, y, c=change: y + share * F.linear(x[0], c))
                hooks.enter_context(hook)
            after = log_probabilities()
        return sum((p.exp() * (p - q)).sum() for p, q in zip(before, after, strict=True)) / len(before)


def _share_in_directions(covariance):
    return covariance.root.square().sum() / covariance.diagonal().sum()
