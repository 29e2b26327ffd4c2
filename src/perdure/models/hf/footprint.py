"""How many numbers a pass of a transformers model holds for one row, estimated from its config."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from perdure.models.hf.attention import kernel_of
from perdure.models.network import Network

_DROPOUTS = ("attention_dropout", "attention_probs_dropout_prob", "attn_pdrop", "dropout_rate")


@dataclass(frozen=True)
class Footprint:
    """All sizes are in bytes, for one row. A number of tokens may be an array, and the size is then one too."""

    network: Network
    number_bytes: int  # of an activation

    def of_a_block(self, tokens: Any) -> Any:
        """The activations that one block holds at once, in a pass without gradients."""
        hidden = self._setting("hidden_size") or self.network.width
        inner = self._setting("intermediate_size", "d_ff", "ffn_dim", "encoder_ffn_dim", "n_inner") or 4 * hidden
        if experts := self._setting("num_experts_per_tok"):
            inner = max(inner, experts * (self._setting("moe_intermediate_size") or inner))
        inner *= self._setting("state_size") or 1  # Mamba has a state for each unit and token
        return tokens * (6 * hidden + 3 * inner) * self.number_bytes

    def of_the_cache(self, tokens: Any) -> Any:
        """The keys and values of all layers, while the model writes."""
        heads = self._setting("num_attention_heads")
        head_width = self._setting("head_dim", "d_kv") or self._setting("hidden_size") // max(1, heads)
        width = (self._setting("num_key_value_heads") or heads) * head_width
        return 2 * self._setting("num_hidden_layers") * width * tokens * self.number_bytes

    def of_logits(self, positions: Any) -> Any:
        """The logits of so many positions and their log-probabilities, in float32."""
        return 2 * 4 * positions * self.network.width if self.network.generative else 0

    def of_attention(self, queries: Any, keys: Any, training_on_a_cpu: bool = False, padded: bool = False) -> Any:
        """What one layer holds for each pair of tokens, which a fused kernel avoids. `padded` rows need a mask."""
        config, heads = self._config, self._setting("num_attention_heads")
        # SDPA takes its plain kernel on a CPU if there is dropout, and on a GPU for grouped queries in float32.
        # `models.hf.attention` prevents the second, in a model whose attention it has replaced.
        grouped = 0 < self._setting("num_key_value_heads") < heads and self.number_bytes == 4
        unreplaced = getattr(config, "_attn_implementation", None) == "sdpa"
        dropout = training_on_a_cpu and any(getattr(config, key, 0) for key in _DROPOUTS)
        if kernel_of(config) == "eager" or dropout or (grouped and unreplaced):
            return 3 * 4 * heads * queries * keys
        if self._setting("relative_attention_num_buckets", "alibi"):  # a bias for each head is added to the mask
            return 2 * self.number_bytes * heads * queries * keys
        return self.number_bytes * queries * keys * (padded | (keys > (self._setting("sliding_window") or np.inf)))

    @property
    def _config(self) -> Any:
        config = getattr(self.network.backbone, "config", None)
        return getattr(config, "text_config", None) or getattr(config, "decoder", None) or config

    def _setting(self, *names: str) -> int:
        """The value of the first of these keys that the config has, or 0. If it differs by layer, the largest."""
        config = self._config
        for name in names:
            # transformers refuses to give an attribute that some layers override, so the stored value comes first.
            value = getattr(config, "__dict__", {}).get(name) or getattr(config, name, None)
            if value and isinstance(value, int | list | tuple):
                return int(np.max(value))
        return 0
