"""`model=hf`: a Hugging Face text model whose pooled hidden states feed the heads."""

import inspect
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from perdure.errors import InputError, check_choice, check_range
from perdure.lora.layer import is_linear
from perdure.models.network import DataShape, Model, Network

log = logging.getLogger(__name__)

# What the architectures call their query, key and value projections.
_ATTENTION_INPUTS = frozenset(
    {"query", "key", "value", "q", "k", "v", "q_proj", "k_proj", "v_proj", "q_lin", "k_lin", "v_lin"}
    | {"query_proj", "key_proj", "value_proj", "c_attn", "query_key_value", "qkv_proj", "Wqkv"}
)


class TextNetwork(Network):
    def __init__(self, backbone: Any, tokenizer: Any, source: str, pooling: str, max_length: int) -> None:
        super().__init__(backbone, backbone.config.hidden_size)
        self.tokenizer = tokenizer
        self.source = source
        self.pooling = pooling
        self.max_length = max_length
        self.causal = any(getattr(module, "is_causal", False) for module in backbone.modules())
        self.accepted = set(inspect.signature(backbone.forward).parameters)
        if self.causal:
            # GPT-2 would add a word's embedding for each token type; its tokenizer makes none.
            self.accepted.discard("token_type_ids")
            backbone.config.use_cache = False

    def features(self, inputs: Mapping[str, Tensor]) -> Tensor:
        output = self.backbone(**{key: value for key, value in inputs.items() if key in self.accepted})
        hidden, mask = output.last_hidden_state, inputs["attention_mask"]
        if self.pooling == "mean":
            return (hidden * mask.unsqueeze(-1)).sum(1) / mask.sum(1, keepdim=True)
        if getattr(output, "pooler_output", None) is not None:
            return output.pooler_output
        return hidden[torch.arange(len(hidden)), mask.sum(1) - 1] if self.causal else hidden[:, 0]

    def default_targets(self) -> list[str]:
        names = {path.rpartition(".")[2] for path, module in self.backbone.named_modules() if is_linear(module)}
        return sorted(names & _ATTENTION_INPUTS)


@dataclass
class HuggingFace(Model):
    name: str = "sentence-transformers/all-MiniLM-L6-v2"
    pooling: str = "mean"
    max_length: int = 256

    def __post_init__(self) -> None:
        check_choice("model.pooling", self.pooling, ("mean", "native"))
        check_range("model.max_length", self.max_length, at_least=4)

    def build(self, shape: DataShape, weights: bool = True) -> Network:
        if shape.features is not None:
            raise InputError("model=hf reads text, but this benchmark holds rows of numbers. Use model=mlp.")
        try:
            with _quiet_transformers():
                backbone, tokenizer, missing = self._load(weights)
        except InputError:
            raise
        except (OSError, ValueError) as error:
            cause = str(error).strip().splitlines()[0]
            raise InputError(
                f"model.name={self.name} could not be loaded: {cause}\n"
                "Give the id of a model on the Hugging Face hub, or a folder with a model and its tokenizer."
            ) from None
        if self.pooling == "mean" and getattr(backbone, "pooler", None) is not None:
            backbone.pooler = None  # unused, so nothing may adapt it or wait for its gradient
            missing = [key for key in missing if not key.startswith("pooler.")]
        if missing:
            log.warning(
                "%s lacks %d of its architecture's tensors, such as %s. They start at random.",
                *(self.name, len(missing), missing[0]),
            )
        limits = (
            self.max_length,
            tokenizer.model_max_length,
            getattr(backbone.config, "max_position_embeddings", 0),
        )
        return TextNetwork(backbone, tokenizer, self.name, self.pooling, min(filter(None, limits)))

    def _load(self, weights: bool) -> tuple[Any, Any, list[str]]:
        from transformers import AutoConfig, AutoModel, AutoTokenizer

        config = AutoConfig.from_pretrained(self.name, trust_remote_code=False)
        if config.is_encoder_decoder:
            raise InputError(f"model.name={self.name} is an encoder-decoder. Use an encoder or a causal model.")
        tokenizer = AutoTokenizer.from_pretrained(self.name, trust_remote_code=False)
        if len(tokenizer) <= len(tokenizer.all_special_tokens):
            # transformers makes up an empty tokenizer when the files are missing; every word would be unknown.
            raise InputError(f"model.name={self.name} has no tokenizer. Save one there with save_pretrained.")
        if not weights:
            with torch.device("meta"):
                return AutoModel.from_config(config, trust_remote_code=False), tokenizer, []
        backbone, loading = AutoModel.from_pretrained(
            self.name, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
        )
        return backbone, tokenizer, sorted(loading["missing_keys"])


@contextmanager
def _quiet_transformers() -> Iterator[None]:
    """Hide the loading report, which lists the pretraining head that is left out on purpose."""
    from transformers.utils import logging as hf_logging

    verbosity, bars = hf_logging.get_verbosity(), hf_logging.is_progress_bar_enabled()
    hf_logging.set_verbosity_error()
    hf_logging.disable_progress_bar()
    try:
        yield
    finally:
        hf_logging.set_verbosity(verbosity)
        if bars:
            hf_logging.enable_progress_bar()
