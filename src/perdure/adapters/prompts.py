"""`adapter=l2p` and `adapter=coda_prompt`: learned prompts for a frozen transformer, chosen for each row by a query.

The query is the row's features from the backbone without prompts. `models.hf.prompted` does both passes.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from perdure.adapters.base import Adapter
from perdure.system.errors import InputError, check_range


@dataclass
class Chosen:
    """The prompts for one batch."""

    #: [examples, tokens, width], which join the embedded input. The features are the mean of what becomes of them.
    tokens: Tensor | None = None
    #: By layer, [examples, 2, tokens, width]: further keys and values for its attention.
    prefixes: dict[int, Tensor] = field(default_factory=dict)
    #: [examples] each: terms to train with.
    losses: dict[str, Tensor] = field(default_factory=dict)


class Prompts(nn.Module, ABC):
    #: The layers whose attention gets prefixes.
    layers: Sequence[int] = ()

    @abstractmethod
    def forward(self, query: Tensor) -> Chosen:
        """`query` is [examples, width]."""


class PromptAdapter(Adapter, ABC):
    @abstractmethod
    def build(self, width: int) -> Prompts: ...

    def apply(self, backbone: nn.Module, default_targets: Sequence[str]) -> None:
        towers = (getattr(backbone, name, None) for name in ("vision_model", "text_model"))
        config: Any = getattr(next((tower for tower in towers if tower is not None), backbone), "config", None)
        if not all(isinstance(getattr(config, key, None), int) for key in ("hidden_size", "num_hidden_layers")):
            raise InputError(
                "Prompts need a transformer encoder from transformers, such as ViT, DINOv2, CLIP's image tower or "
                "BERT. Choose one with model=hf, or use adapter=lora."
            )
        prompts = self.build(config.hidden_size)
        if max(prompts.layers, default=0) >= config.num_hidden_layers:
            raise InputError(f"adapter.layers counts from 0, and this model has {config.num_hidden_layers} layers.")
        backbone.requires_grad_(False).add_module("prompts", prompts)


@dataclass
class L2P(PromptAdapter):
    """Learning to Prompt (Wang et al. 2022)."""

    leaves_base_alone = True
    pool: int = 10
    length: int = 5
    top: int = 5
    pull: float = 0.1

    def __post_init__(self) -> None:
        check_range("adapter.pool", self.pool, at_least=1)
        check_range("adapter.length", self.length, at_least=1)
        check_range("adapter.top", self.top, at_least=1, at_most=self.pool)
        check_range("adapter.pull", self.pull, at_least=0)

    def build(self, width: int) -> Prompts:
        return PromptPool(self, width)


class PromptPool(Prompts):
    """Each row gets the `top` prompts whose keys have the highest cosine with its query, and pulls those keys to it.

    A row chooses alone. The authors' code can let a batch vote, which makes a test row's answer depend on its batch.
    """

    def __init__(self, settings: L2P, width: int) -> None:
        super().__init__()
        self.settings = settings
        self.keys = nn.Parameter(torch.empty(settings.pool, width).uniform_(-1, 1))
        self.values = nn.Parameter(torch.empty(settings.pool, settings.length, width).uniform_(-1, 1))

    def forward(self, query: Tensor) -> Chosen:
        cosines = F.normalize(query, dim=1) @ F.normalize(self.keys, dim=1).T
        # As a product, as the gradient of an indexed tensor is summed in no fixed order.
        chosen = F.one_hot(cosines.topk(self.settings.top).indices, len(self.keys)).to(cosines.dtype)
        tokens = torch.einsum("btp,pld->btld", chosen, self.values).flatten(1, 2)
        return Chosen(tokens, losses={"prompt_keys": self.settings.pull * (chosen.sum(1) * (1 - cosines)).sum(1)})


@dataclass
class CodaPrompt(PromptAdapter):
    """CODA-Prompt (Smith et al. 2023)."""

    leaves_base_alone = True
    pool: int = 100
    length: int = 8
    layers: list[int] = field(default_factory=lambda: [0, 1, 2, 3, 4])
    per_task: int | None = None
    orthogonality: float = 0.0

    def __post_init__(self) -> None:
        check_range("adapter.pool", self.pool, at_least=1)
        check_range("adapter.per_task", self.per_task, at_least=1, at_most=self.pool)
        check_range("adapter.orthogonality", self.orthogonality, at_least=0)
        if self.length < 2 or self.length % 2:
            raise InputError(f"adapter.length={self.length} must be even and above 0: half are keys, and half values.")
        if not self.layers or min(self.layers) < 0 or len(set(self.layers)) < len(self.layers):
            raise InputError(f"adapter.layers={self.layers} must be different layers, counted from 0, such as [0,1,2].")

    def build(self, width: int) -> Prompts:
        return PromptComponents(self, width)

    def check_room(self, used: int, tasks_left: int) -> int:
        """How many components each of the tasks that are left gets."""
        each = self.per_task or (self.pool - used) // tasks_left
        if not each or used + each * tasks_left > self.pool:
            raise InputError(
                f"adapter.pool={self.pool} has {self.pool - used} components left, too few for {tasks_left} tasks. "
                "Start with a larger pool; to leave room for init_from, also set adapter.per_task."
            )
        return each

    def begin_task(self, backbone: nn.Module, tasks: range, all_tasks: int) -> None:
        components: Any = backbone.get_submodule("prompts")
        used = int(components.span[1]) if tasks.start else 0
        components.move_on(used, used + len(tasks) * self.check_room(used, all_tasks - tasks.start))


class PromptComponents(Prompts):
    """A layer's prefix is Σₘ cos(query ⊙ Aₘ, Kₘ)·Pₘ over the components in use, of which only the newest train.

    Each row of `trained` [layers, pool, (2 + length) × width] is one component's K, A and P. The earlier tasks' are
    read from a copy, which neither momentum nor weight decay can move.
    """

    kept: Tensor
    span: Tensor  # the first component that trains, and the first that is not in use

    def __init__(self, settings: CodaPrompt, width: int) -> None:
        super().__init__()
        self.settings, self.layers = settings, settings.layers
        self._sizes = [width, width, settings.length * width]
        self.trained = nn.Parameter(torch.empty(len(self.layers), settings.pool, sum(self._sizes)))
        self.register_buffer("kept", torch.zeros_like(self.trained))
        self.register_buffer("span", torch.tensor([0, settings.pool]))
        self._start_anew(0, settings.pool)

    @torch.no_grad()
    def move_on(self, start: int, stop: int) -> None:
        first = int(self.span[0])
        self.kept[:, first:start] = self.trained[:, first:start]
        self.span.copy_(torch.tensor([start, stop]))
        self._start_anew(start, stop)

    @torch.no_grad()
    def _start_anew(self, start: int, stop: int) -> None:
        """K, A and P get unit vectors, orthogonal to each other and to the earlier ones while there is room."""
        for own, kept in zip(self.trained.split(self._sizes, -1), self.kept.split(self._sizes, -1), strict=True):
            drawn = torch.randn(len(own), stop - start, own.shape[-1])
            orthogonal = torch.linalg.qr(torch.cat([kept[:, :start].cpu(), drawn], dim=1).mT).Q.mT[:, start:]
            drawn[:, : orthogonal.shape[1]] = orthogonal
            own[:, start:stop] = F.normalize(drawn, dim=-1)

    def forward(self, query: Tensor) -> Chosen:
        start, stop = self.span.tolist()
        parts = torch.cat([self.kept[:, :start], self.trained[:, start:stop]], dim=1).split(self._sizes, -1)
        keys, attention, prompts = parts
        # cos(q ⊙ A, K), without the [examples, components, width] of q ⊙ A.
        lengths = (query.square() @ attention.square().transpose(1, 2)).clamp_min(1e-24).sqrt()  # ONNX lacks mT
        weights = query @ (attention * F.normalize(keys, dim=-1)).transpose(1, 2) / lengths
        prefixes = (weights @ prompts).unflatten(-1, (2, -1, query.shape[1]))
        chosen = Chosen(prefixes=dict(zip(self.layers, prefixes, strict=True)))
        if self.settings.orthogonality:
            identity = torch.eye(stop, device=query.device)
            overlap = sum((part @ part.transpose(1, 2) - identity).square().mean((1, 2)).sum() for part in parts)
            chosen.losses["prompt_overlap"] = self.settings.orthogonality * overlap * query.new_ones(len(query))
        return chosen
