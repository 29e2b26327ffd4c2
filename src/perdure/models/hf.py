"""`model=hf`: a Hugging Face model, with linear heads or answering in words."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from perdure.errors import InputError, check_choice, check_range
from perdure.models.hf_language import LanguageNetwork
from perdure.models.hf_network import HubNetwork
from perdure.models.hf_pooled import PooledNetwork, final_layer
from perdure.models.network import DataShape, Model, Network

log = logging.getLogger(__name__)


@dataclass
class HuggingFace(Model):
    name: str = "sentence-transformers/all-MiniLM-L6-v2"
    pooling: str = "mean"
    max_length: int = 256
    head: str = "auto"
    chat_template: bool | None = None
    image_size: int | None = None
    gradient_checkpointing: bool = False
    trust_remote_code: bool = False

    def __post_init__(self) -> None:
        check_choice("model.pooling", self.pooling, ("mean", "native"))
        check_choice("model.head", self.head, ("auto", "linear", "lm"))
        check_range("model.max_length", self.max_length, at_least=4)
        check_range("model.image_size", self.image_size, at_least=1)

    def build(self, shape: DataShape, weights: bool = True) -> Network:
        if shape.inputs == "numbers":
            raise InputError("model=hf reads text or images, but this benchmark holds rows of numbers. Use model=mlp.")
        try:
            with quiet_transformers():
                network = self._network(shape, weights)
        except InputError:
            raise
        except (OSError, ValueError, ImportError) as error:
            if "trust_remote_code" in str(error):
                raise InputError(
                    f"model.name={self.name} needs its own code to be run. If you trust its author, "
                    "set model.trust_remote_code=true."
                ) from None
            raise InputError(
                f"model.name={self.name} could not be loaded: {str(error).strip().splitlines()[0]}\n"
                "Give the id of a model on the Hugging Face hub, or a folder with a model and its tokenizer."
            ) from None
        if self.gradient_checkpointing:
            network.checkpoint_blocks()
        return network

    def _network(self, shape: DataShape, weights: bool) -> HubNetwork:
        import transformers

        config = self._fetch(transformers.AutoConfig)
        if ("images" if hasattr(config, "image_size") else "text") != shape.inputs:
            example = "facebook/dinov2-small" if shape.inputs == "images" else "google/flan-t5-small"
            raise InputError(
                f"model.name={self.name} does not read {shape.inputs}, which this benchmark holds. "
                f"Choose a model that does, such as {example}" + ", or model=mlp." * (shape.inputs == "images")
            )
        if self._answers_in_words(config, shape):
            loader = (
                transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
            )
            backbone, missing = self._backbone(loader, config, weights)
            network: HubNetwork = self._speaking(LanguageNetwork(backbone, self.name), shape)
        else:
            native = self.pooling == "native" and _classifier_class(config, shape.inputs)
            backbone, missing = self._backbone(native or transformers.AutoModel, config, weights)
            network = pooled = PooledNetwork(
                backbone, self.name, self.pooling, final_layer(backbone) if native else None
            )
            if shape.inputs == "images":
                pooled.read_images(self._fetch(transformers.AutoImageProcessor), self.image_size)
            else:
                pooled.read_text(self._tokenizer(), self.max_length)
                backbone.config.pad_token_id = pooled.pad_id  # how a causal classifier finds a row's last token
        network.made = sorted(missing & network.backbone.state_dict().keys())
        if network.made:
            log.warning(
                "%s lacks %d of its architecture's tensors, such as %s. They are drawn at random.",
                *(self.name, len(network.made), network.made[0]),
            )
        return network

    def _answers_in_words(self, config: Any, shape: DataShape) -> bool:
        from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_MASKED_LM_MAPPING

        # BERT has a causal class too, for when it is configured as a decoder.
        encoder = type(config) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
        causal = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING and not encoder
        able = (
            causal or config.is_encoder_decoder or "AutoModelForCausalLM" in (getattr(config, "auto_map", None) or {})
        )
        if shape.outputs == "classes" and self.head != "lm":
            return able and self.head == "auto" and self.pooling == "mean"
        if not able:
            raise InputError(
                f"This run needs a model that writes text, and model.name={self.name} does not. "
                "Choose a causal model or an encoder-decoder, such as HuggingFaceTB/SmolLM2-135M."
            )
        if self.head == "linear":
            raise InputError("model.head=linear needs labels, and this benchmark's answers are text.")
        return True

    def _speaking(self, network: LanguageNetwork, shape: DataShape) -> LanguageNetwork:
        tokenizer = self._tokenizer()
        if self.chat_template and not tokenizer.chat_template:
            raise InputError(f"model.chat_template=true, but the tokenizer of {self.name} has none.")
        if shape.outputs == "text" and network.encoder_decoder:
            raise InputError(f"Plain text is modelled by a causal model, and {self.name} is an encoder-decoder.")
        network.read_text(tokenizer, self.max_length)
        network.speak(
            chat=bool(tokenizer.chat_template) and self.chat_template is not False and shape.outputs != "text"
        )
        return network

    def _fetch(self, loader: Any, **options: Any) -> Any:
        return loader.from_pretrained(self.name, trust_remote_code=self.trust_remote_code, **options)

    def _tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        tokenizer = self._fetch(AutoTokenizer)
        if len(set(tokenizer.get_vocab()) - set(tokenizer.all_special_tokens)) <= 1:
            # transformers makes up an empty tokenizer when the files are missing; every word would be unknown.
            raise InputError(f"model.name={self.name} has no tokenizer. Save one there with save_pretrained.")
        return tokenizer

    def _backbone(self, loader: Any, config: Any, weights: bool) -> tuple[Any, set[str]]:
        if not weights:
            with torch.device("meta"):
                return loader.from_config(config, trust_remote_code=self.trust_remote_code), set()
        backbone, loading = self._fetch(loader, dtype=torch.float32, output_loading_info=True)
        return backbone, set(loading["missing_keys"])


def _classifier_class(config: Any, inputs: str) -> Any:
    import transformers

    if inputs == "images":
        return transformers.AutoModelForImageClassification
    known = type(config) in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
    return transformers.AutoModelForSequenceClassification if known else None


@contextmanager
def quiet_transformers() -> Iterator[None]:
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
