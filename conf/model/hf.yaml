# A Hugging Face encoder, causal model, encoder-decoder, vision model or Mamba, by hub id or folder.
_target_: perdure.models.hf.HuggingFace
name: sentence-transformers/all-MiniLM-L6-v2  # a hub id or a folder; auto: this one for text, and DINOv2-small for images
head: auto                     # linear, or lm to write the label; auto: lm if the model can write and pooling is mean
pooling: mean                  # for heads: over the real tokens; cls, the class token; or native, as transformers' own classifier pools
max_length: 256                # tokens in a text or a prompt; the model's own limit applies too
chat_template: null            # unset, the tokenizer's is used if it has one
template_args: null            # for the chat template, such as {enable_thinking: false}
template_date: "2024-07-26"    # what a chat template gets if it asks for today's date
image_size: null               # pixels a side; unset, the model's own
dtype: float32                 # of the frozen base: float32, bfloat16, or auto for the one that it was saved in
quantize: none                 # nf4 or int8: store the frozen base's linear layers in four or eight bits
gradient_checkpointing: false  # recompute each block in the backward pass, to save memory
trust_remote_code: false       # run a model's own code
rules_version: 2               # 1 begins and ends responses as runs of format 1 did; those runs keep it
