"""The causal architectures of transformers whose rows are known to come out in a batch as they do alone.

A short trial cannot prove that: Llama 4 scales a query by its index in the row, but only from the 8,192nd on. So an
architecture is listed once its source has been read, and `tests/instructions/test_rows_in_batches.py` compares it with
single rows. One that is not listed still works, and only runs more slowly.
"""

from typing import Any

#: They know a token's place only from `position_ids`, and mix tokens only in attention under a mask.
PACKED = frozenset(
    {"llama", "mistral", "ministral", "mixtral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "smollm3", "gpt_oss"}
    | {"gemma", "gemma2", "gemma3_text", "gemma4_text", "vaultgemma", "phi", "phi3", "phimoe"}
    | {"olmo", "olmo2", "olmo3", "olmoe", "granite", "granitemoe", "cohere", "cohere2", "glm", "glm4", "glm4_moe"}
    | {"deepseek_v2", "deepseek_v3", "exaone4", "ernie4_5", "seed_oss", "apertus", "arcee", "helium"}
    | {"gpt2", "gpt_neox", "gpt_bigcode", "opt", "starcoder2", "ministral3"}
)
#: They write the same after padding that the mask hides. RWKV, for one, ignores the mask.
PADDED_ON_THE_LEFT = PACKED | frozenset(
    {"bloom", "falcon", "gptj", "gpt_neo", "codegen", "mpt", "xglm", "biogpt", "gemma3n_text", "nemotron", "stablelm"}
    | {"mamba", "mamba2", "falcon_mamba", "falcon_h1", "jamba", "bamba", "nemotron_h", "granitemoehybrid"}
    | {"lfm2", "qwen3_next", "qwen3_5_text"}
)


def is_among(known: frozenset[str], model: Any) -> bool:
    """Whether the model's architecture is in `known`. A model with its own code never is, whatever it calls itself."""
    return model.config.get_text_config().model_type in known and type(model).__module__.startswith("transformers.")
