"""The `probes` config section."""

from dataclasses import dataclass

from perdure.models.network import Network
from perdure.system.errors import InputError, check_choice, check_range
from perdure.tasks.kinds.likelihood import CHOICE_METRICS


@dataclass
class ProbeSettings:
    path: str | None = None
    max_rows: int | None = None
    metric: str = "accuracy"
    chat_template: bool = False
    lm_eval: list[str] | None = None
    shots: int | None = None

    def __post_init__(self) -> None:
        check_range("probes.max_rows", self.max_rows, at_least=1)
        check_choice("probes.metric", self.metric, CHOICE_METRICS)
        check_range("probes.shots", self.shots, at_least=0)

    @property
    def wanted(self) -> bool:
        return bool(self.path or self.lm_eval)

    def check(self, network: Network) -> None:
        if self.wanted and not network.generative:
            raise InputError(
                "Probes need a model that writes text, and this one has linear heads. "
                "Choose a causal model with model.head=lm, or unset probes.path and probes.lm_eval."
            )
        if self.wanted and self.chat_template and not getattr(network.tokenizer, "chat_template", None):
            raise InputError(f"probes.chat_template=true, but the tokenizer of {network.source} has none.")
