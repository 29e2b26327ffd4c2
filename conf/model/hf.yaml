# A Hugging Face encoder or causal model, by hub id or folder, with a linear head on its pooled states.
_target_: perdure.models.hf.HuggingFace
name: sentence-transformers/all-MiniLM-L6-v2
pooling: mean    # over the real tokens; or native: the model's pooler, else its first (causal: last) token
max_length: 256  # tokens; the model's own limit applies too
