"""What all networks on a Hugging Face backbone share: the tokenizer, default targets, checkpointing."""

import hashlib
import json
import math
import re
from abc import ABC
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import copy_context
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from perdure.fisher.signals import evaluation_mode
from perdure.models.hf import architectures, attention, lora_targets
from perdure.models.loading.stacks import stacks_of
from perdure.models.network import Network
from perdure.system.errors import InputError
from perdure.system.seeding import borrowed_generators

# With model.max_length unset: the tokens in a text, and the most to which a task's prompts may raise that.
_USUAL_LENGTH, _LONGEST_PROMPT = 256, 4096
_ROUNDING = {torch.float32: 1e-4, torch.bfloat16: 8 * torch.finfo(torch.bfloat16).eps}  # relative, of the outputs


class HubNetwork(Network, ABC):
    backbone: Any
    #: The path of the part that reads the inputs, in a model that has one for text and one for images.
    tower = ""

    def __init__(self, backbone: Any, source: str, width: int) -> None:
        super().__init__(backbone, width)
        self.source = source
        self.made = []
        self.base_dtype = backbone.config.dtype or torch.float32  # a model that was never loaded names none
        self.processor: Any = None  # for images
        if attention.kernel_of(backbone.config) == "sdpa" and attention.groups_queries(backbone):
            attention.replace_attention(backbone)

    def read_text(self, tokenizer: Any, max_length: int | None) -> None:
        self.text.tokenizer = tokenizer
        positions = getattr(self._text_config(), "max_position_embeddings", None)
        self.text.positions = positions if (positions or 0) > 0 else None  # XLNet says -1 for no limit
        own_limits = list(filter(None, (tokenizer.model_max_length, self.text.positions)))
        self.text.max_length = min([max_length or _USUAL_LENGTH, *own_limits])
        self.text.longest_prompt = min([max_length or _LONGEST_PROMPT, *own_limits])
        self._embeddings = self.backbone.get_submodule(self.tower).get_input_embeddings().weight.shape[0]
        if tokenizer.vocab_size > self._embeddings:
            raise InputError(f"The tokenizer of {self.source} has more tokens than the model has embeddings.")
        # Any id serves where a tokenizer has none, or one that was added without an embedding, as padding is masked.
        candidates = (tokenizer.pad_token_id, tokenizer.eos_token_id, 0)
        self.text.pad_id = next(i for i in candidates if i is not None and i < self._embeddings)
        rules = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else sorted(tokenizer.get_vocab().items())
        about = [type(tokenizer).__name__, rules, tokenizer.chat_template, tokenizer.truncation_side]
        self.text.tokenizer_id = hashlib.sha256(json.dumps([*about, tokenizer.model_input_names]).encode()).hexdigest()
        if tokenizer.pad_token_id not in (None, self.text.pad_id):  # for those who pad with the loaded or exported one
            tokenizer.pad_token = tokenizer.convert_ids_to_tokens(self.text.pad_id)

    def check_tokens(self, ids: np.ndarray) -> None:
        if len(ids) and ids.max() >= self._embeddings:
            raise InputError(
                f"The token {self.tokenizer.convert_ids_to_tokens(int(ids.max()))!r} was added to the tokenizer of "
                f"{self.source}, and the model has no embedding for it. Call resize_token_embeddings and save the "
                "model again, or keep that token out of the rows and the template."
            )

    @cached_property
    def longest_batched_row(self) -> float:
        if self.tokenizer is None:
            return math.inf
        if self.device.type == "meta" or architectures.is_among(architectures.PADDED_ON_THE_LEFT, self.backbone):
            return _length_of_fixed_rotations(self._text_config())
        return _length_of_fixed_rotations(self._text_config()) if self._ignores_padding() else 0

    def _ignores_padding(self) -> bool:
        """Whether a row comes out the same with padding on its right. In FNet and ConvBERT it does not."""
        tokens = self.tokenizer("the sun is very hot", truncation=True, max_length=self.text.max_length - 1).input_ids
        padding = min(7, self.text.max_length - len(tokens))
        row = torch.tensor([tokens + [self.text.pad_id] * padding], device=self.device).clamp(max=self._embeddings - 1)
        mask = torch.tensor([[1] * len(tokens) + [0] * padding], device=self.device)
        response = {"response_ids": row[:, :1], "response_mask": mask[:, :1]} if self.generative else {}
        with self._trial_pass() as rounding:
            padded = self.features({"input_ids": row, "attention_mask": mask, **response})
            alone = self.features({"input_ids": row[:, :-padding], "attention_mask": mask[:, :-padding], **response})
        return not (padded - alone).abs().max() > rounding * alone.abs().max()

    def dummy_inputs(self) -> dict[str, Tensor]:
        """One made-up row, a black image or a few tokens, for a pass that only inspects the model."""
        if self.image_inputs is not None:
            pixels = self.image_inputs([np.zeros((32, 32), np.uint8)])["pixel_values"]
            return {"pixel_values": pixels.to(self.device, self.base_dtype)}
        names = ["input_ids", "attention_mask", *(["response_ids", "response_mask"] if self.generative else [])]
        return dict.fromkeys(names, torch.ones(1, 4, dtype=torch.long, device=self.device))

    @contextmanager
    def _trial_pass(self) -> Iterator[float]:
        """A context for test passes that change no state. It yields the relative error that rounding may cause."""
        halved = any(parameter.dtype == torch.bfloat16 for parameter in self.parameters())
        precision = torch.autocast(self.device.type, torch.bfloat16, enabled=halved, cache_enabled=False)
        with torch.no_grad(), evaluation_mode(self), borrowed_generators(), precision:
            yield _ROUNDING[torch.bfloat16 if halved else torch.float32]

    def other_towers(self) -> list[str]:
        configs = [getattr(self.backbone.config, name, None) for name in ("vision_config", "audio_config")]
        kinds = tuple(type(config) for config in configs if config is not None) if self.tokenizer else ()
        return [path for path, part in self.backbone.named_modules() if type(getattr(part, "config", None)) in kinds]

    def _text_config(self) -> Any:
        return getattr(self.backbone.config, "text_config", None) or self.backbone.config

    def default_targets(self) -> list[str]:
        return lora_targets.attention_inputs(self.backbone)

    def peft_refuses(self, path: str) -> bool:
        return self.backbone.config.model_type in lora_targets.MAMBAS and bool(re.search(r"\bout_proj$", path))

    def whole_model(self) -> Any:
        """The backbone as transformers would load it."""
        return self.backbone

    def stacks(self) -> dict[str, nn.ModuleList]:
        """The lists of blocks, by path: one, or an encoder's and a decoder's."""
        return stacks_of(self)

    def blocks(self) -> list[nn.Module]:
        return [block for stack in self.stacks().values() for block in stack] or [self.backbone]

    def insert_block(self, path: str, after: str, block: nn.Module) -> str:
        """Insert a block into the stack at `path`, after the named one. Returns its path, with the next free number.

        A ModuleList runs in the order of its table, whatever the names in it are.
        """
        stack = self.stacks()[path]
        blocks, name = list(stack._modules.items()), str(len(stack))
        position = list(stack._modules).index(after) + 1
        stack._modules.clear()
        stack._modules.update([*blocks[:position], (name, block), *blocks[position:]])
        for number, one in list(enumerate(stack))[position:]:
            for module in one.modules():
                if getattr(module, "layer_idx", None) is not None:
                    vars(module)["layer_idx"] = number  # its place in the cache
        self._tell_configs(path, position)
        return f"{path}.{name}"

    def _tell_configs(self, path: str, position: int) -> None:
        """Count a new block in the configs. Otherwise it might never run, and would get no place in the cache."""
        root, blocks = self.backbone.config, len(self.stacks()[path])
        own: Any = getattr(self.get_submodule(path.rpartition(".")[0]), "config", root)
        decoder = root.is_encoder_decoder and own.is_decoder
        own.num_hidden_layers = blocks
        for config in (own, root):
            setattr(config, "num_decoder_layers" if decoder else "num_hidden_layers", blocks)
            if (kinds := getattr(config, "layer_types", None)) and len(kinds) < blocks:
                config.layer_types = [*kinds[:position], kinds[position - 1], *kinds[position:]]

    def number_blocks_in_order(self) -> None:
        """Renumber the blocks, as transformers expects of a saved model. After growth, that may rename tensors."""
        for stack in self.stacks().values():
            blocks = list(stack)
            stack._modules.clear()
            stack.extend(blocks)
        for module in self.backbone.modules():
            if vars(module).get("scale_attn_by_inverse_layer_idx"):
                _scale_as_its_number_says(module)

    def checkpoint_blocks(self) -> None:
        """Recompute each block in the backward pass, instead of keeping its activations.

        The library's own switch acts only in training mode. The Fisher is measured in evaluation mode, and
        would then need all the memory that training has saved.
        """
        blocks = recomputable_blocks(self.backbone)
        if not blocks:
            raise InputError(f"{self.source} marks no blocks for model.gradient_checkpointing. Turn it off.")
        for block in blocks:
            block.forward = partial(_recomputed, block)


def _length_of_fixed_rotations(config: Any) -> float:
    """The length beyond which dynamic RoPE and LongRoPE rotate every row of a batch as its longest row needs."""
    rope = getattr(config, "rope_parameters", None) or {}
    lengths = [math.inf]
    for own in (rope, *(of_layers for of_layers in rope.values() if isinstance(of_layers, dict))):
        if own.get("rope_type") == "dynamic":
            lengths.append(config.max_position_embeddings)
        elif own.get("rope_type") == "longrope":
            lengths.append(own.get("original_max_position_embeddings") or config.original_max_position_embeddings)
    return min(lengths)


def recomputable_blocks(model: nn.Module) -> list[nn.Module]:
    from transformers.modeling_layers import GradientCheckpointingLayer

    return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]


def _recomputed(block: Any, *args: Any, **kwargs: Any) -> Any:
    forward = partial(type(block).forward, block, **kwargs)
    if hasattr(block, "takes_prefixes"):  # which are in a context variable. Not always, as this cannot be compiled.
        forward = partial(copy_context().run, forward)
    # Not reentrant: that form runs the block without a graph, so hooks inside it would see no gradient.
    return checkpoint(forward, *args, use_reentrant=False) if torch.is_grad_enabled() else forward(*args)


@torch.no_grad()
def _scale_as_its_number_says(attention: Any) -> None:
    """Some GPT-2s divide a block's attention by its number. A copy has its source's, so its queries make up for it."""
    expected = (attention.head_dim**-0.5 if attention.scale_attn_weights else 1) / (attention.layer_idx + 1)
    for tensor in (attention.c_attn.weight, attention.c_attn.bias):
        tensor[..., : attention.embed_dim] *= attention.scaling / expected
    attention.scaling = expected
