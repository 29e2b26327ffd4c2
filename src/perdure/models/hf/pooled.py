"""A Hugging Face text or vision model whose pooled states feed heads."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import takewhile
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from perdure.adapters.prompts import Prompts
from perdure.fisher.signals import evaluation_mode
from perdure.lora.layer import is_adaptable
from perdure.models.hf import prompted
from perdure.models.hf.interpolation import interpolate_positions_on_the_cpu
from perdure.models.hf.network import HubNetwork
from perdure.models.network import StopForward, let_norms_take_single_values, replaced_forwards
from perdure.system.errors import InputError
from perdure.system.seeding import borrowed_generators


class PooledNetwork(HubNetwork):
    """With `classifier`, the backbone is transformers' own classifier less the final layer at that path.

    So whatever an architecture does to pool, an exported classifier agrees with it by construction.
    """

    takes_features = True

    def __init__(
        self, backbone: Any, source: str, pooling: str = "mean", classifier: str | None = None, tower: str = ""
    ) -> None:
        final: Any = backbone.get_submodule(classifier) if classifier else None
        config = backbone.get_submodule(tower).config if tower else backbone.config.get_text_config()
        super().__init__(backbone, source, getattr(config, "hidden_size", 0) if final is None else final.in_features)
        self.pooling = pooling
        self.classifier = classifier
        self.resized = False  # whether images come at another size than the model's own
        self.encoder_only = backbone.config.is_encoder_decoder and final is None
        self.tower = tower
        self._is_timm = backbone.config.model_type == "timm_wrapper"
        self._pools_itself = bool(tower) or backbone.config.model_type.startswith(("clip", "siglip"))
        self._prompt_losses: list[dict[str, Tensor]] | None = None  # of each piece of the training batch under way
        self._own_losses: dict[str, Tensor] = {}
        self._accepted = set(inspect.signature(self._body().forward).parameters)
        if any(getattr(module, "is_causal", False) for module in backbone.modules()):
            self._accepted.discard("token_type_ids")  # GPT-2 would add a word's embedding for each
            if pooling == "cls" and not self._pools_itself:
                raise InputError(
                    f"The first token of {source} sees no other, so model.pooling=cls cannot work. Use mean."
                )
        if classifier:
            self.heads.with_bias = final.bias is not None
            backbone.set_submodule(classifier, nn.Identity())
        # Parts that are never used leave the tree, so that nothing adapts them or waits for their gradient.
        is_unused = {"decoder": self.encoder_only, "pooler": pooling != "native"}
        unused = [name for name in is_unused if is_unused[name] and not classifier]
        if tower:
            unused = [name for name, _ in backbone.named_children() if name != tower]
        parts = {name: getattr(backbone, name, None) for name in unused}
        self._spare = {name: part for name, part in parts.items() if part is not None and list(part.parameters())}
        for name in self._spare:
            setattr(backbone, name, None)
        let_norms_take_single_values(backbone)

    def features(self, inputs: Mapping[str, Tensor]) -> Tensor:
        if "features" in inputs:
            return inputs["features"]
        if "prefix_states" not in inputs:
            return self._computed(inputs)
        with replaced_forwards(dict.fromkeys(self._frozen_blocks(), lambda *_, **__: inputs["prefix_states"])):
            return self._computed(inputs)

    def prefix_states(self, inputs: Mapping[str, Tensor]) -> Tensor | None:
        if not self.backbone_trains():
            return self._computed(inputs)
        if not (blocks := self._frozen_blocks()):
            return None

        def stop(_: nn.Module, __: Any, output: Any) -> None:
            raise StopForward(output)

        try:
            with blocks[-1].register_forward_hook(stop):
                self._computed(inputs)
        except StopForward as reached:  # T5's blocks hand on more than their states, and cannot be skipped
            return reached.args[0] if isinstance(reached.args[0], Tensor) else None
        return None

    def _frozen_blocks(self) -> list[nn.Module]:
        """The blocks before the first one that trains. There are none if anything outside the blocks trains."""
        stacks = list(self.stacks().values())
        outside = set(self.backbone.parameters()) - {p for stack in stacks for p in stack.parameters()}
        if len(stacks) != 1 or any(parameter.requires_grad for parameter in outside):
            return []
        return list(takewhile(lambda block: not any(p.requires_grad for p in block.parameters()), stacks[0]))

    def _computed(self, inputs: Mapping[str, Tensor]) -> Tensor:
        if (prompts := self.prompts) is None:
            return self._pooled(self._output(inputs), inputs)
        with torch.no_grad(), evaluation_mode(self.backbone):
            query = self._pooled(self._output(inputs), inputs)
        with torch.autocast(query.device.type, enabled=False):
            chosen = prompts(query.float())
        if self._prompt_losses is not None and torch.is_grad_enabled():  # not for a reference model's pass
            self._prompt_losses.append(chosen.losses)
        if chosen.tokens is not None:
            return prompted.features_of_tokens(self._body(), self._output, inputs, chosen.tokens)
        with prompted.attending_to(chosen.prefixes):
            return self._pooled(self._output(inputs), inputs)

    def _output(self, inputs: Mapping[str, Tensor]) -> Any:
        arguments: dict[str, Any] = {"use_cache": False, "interpolate_pos_encoding": self.resized, **inputs}
        return self._body()(**{k: value for k, value in arguments.items() if k in self._accepted})

    def _pooled(self, output: Any, inputs: Mapping[str, Tensor]) -> Tensor:
        if self.classifier:
            return output.logits
        if self._is_timm or (self.pooling == "cls" and self._pools_itself):
            return output.pooler_output
        hidden = output.last_hidden_state
        if hidden.dim() == 4:  # a convolutional network's [examples, channels, height, width]
            return hidden.mean((2, 3))
        if self.pooling == "cls":
            return hidden[:, 0]
        mask = inputs.get("attention_mask", hidden.new_ones(hidden.shape[:2], dtype=torch.long))
        if self.pooling == "mean":
            return (hidden * mask.unsqueeze(-1)).sum(1) / mask.sum(1, keepdim=True)
        return hidden[torch.arange(len(hidden)), mask.sum(1) - 1]  # a model with no classifier class, like Mamba

    @property
    def prompts(self) -> Prompts | None:
        found = self.backbone._modules.get("prompts")
        return found if isinstance(found, Prompts) else None

    def take_prompts(self) -> None:
        assert self.prompts is not None
        if self.classifier:
            raise InputError("Prompts cannot be part of transformers' classifiers. Use model.pooling=mean or cls.")
        prompted.prepare(self._body(), self.prompts.layers, str(self.source))

    @contextmanager
    def one_batch(self) -> Iterator[None]:
        self._prompt_losses = found = list[dict[str, Tensor]]()
        try:
            yield
        finally:
            self._prompt_losses = None
        self._own_losses = {name: torch.cat([p[name] for p in found]).mean() for name in (found[0] if found else ())}

    def own_losses(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        found, self._own_losses = self._own_losses, {}
        return found, {}

    def default_targets(self) -> list[str]:
        """Attention's inputs; or in a vision model without attention, every layer that LoRA can adapt."""
        if (usual := super().default_targets()) or self.processor is None:
            return usual
        inside = set(self.backbone.base_model.modules())
        return [path for path, module in self.backbone.named_modules() if is_adaptable(module) and module in inside]

    def feature_cache_key(self) -> str:
        config = {key: value for key, value in self.backbone.config.to_dict().items() if key != "_name_or_path"}
        return repr((config, self.pooling, self.resized, self.processor and self.processor.to_json_string()))

    def read_images(self, processor: Any, size: int | None) -> None:
        self.processor, self.resized = processor, size is not None
        if size is not None and self._is_timm:
            _resize_timm(self.backbone, processor, size)
        elif size is not None and hasattr(processor, "crop_pct"):  # ResNet's and ConvNeXt's, which crop a square
            processor.size, processor.crop_pct = type(processor.size)(shortest_edge=size), 1.0
        elif size is not None:
            processor.size, processor.do_center_crop = type(processor.size)(height=size, width=size), False
        self.image_inputs = self._pixel_values
        interpolate_positions_on_the_cpu(self.backbone)
        if self.classifier:
            return
        if self.device.type != "meta":
            self._measure_width()
        elif not self.width:
            with suppress(RuntimeError):  # without weights, a pass that reads a value cannot end
                self._measure_width()

    def _measure_width(self) -> None:
        """Find the number of features by a forward pass, since few vision configs state it."""
        with torch.no_grad(), evaluation_mode(self), borrowed_generators(), self.in_its_own_precision():
            self.width = self._computed(self.dummy_inputs()).shape[1]

    def whole_model(self) -> Any:
        for name, part in self._spare.items():
            setattr(self.backbone, name, part)
        return self.backbone.base_model if self.classifier else self.backbone

    @property
    def image_mode(self) -> str:
        """Pillow's name for the colours that it reads."""
        config = getattr(self.backbone.config, "vision_config", self.backbone.config)
        return "L" if getattr(config, "num_channels", 3) == 1 else "RGB"

    def _pixel_values(self, images: list[np.ndarray]) -> dict[str, Tensor]:
        converted = [Image.fromarray(image).convert(self.image_mode) for image in images]
        return {"pixel_values": self.processor(images=converted, return_tensors="pt")["pixel_values"]}

    def _body(self) -> Any:
        backbone: Any = self.backbone
        return backbone.get_encoder() if self.encoder_only else backbone.get_submodule(self.tower)


def _resize_timm(backbone: Any, processor: Any, size: int) -> None:
    import timm

    processor.data_config |= {"input_size": (processor.data_config["input_size"][0], size, size), "crop_pct": 1.0}
    processor.val_transforms = timm.data.create_transform(**processor.data_config, is_training=False)
    if hasattr(backbone.timm_model, "set_input_size"):  # a transformer, whose positions are resampled
        backbone.timm_model.set_input_size(img_size=(size, size))
        backbone.config.model_args = (backbone.config.model_args or {}) | {"img_size": size}


def final_layer(model: Any) -> str:
    """The path of the layer that gives a transformers classifier its logits."""
    inside = set() if model.base_model is model else set(model.base_model.modules())
    return [path for path, m in model.named_modules() if isinstance(m, nn.Linear) and m not in inside][-1]
