"""Responses that think aloud in `<think>…</think>` before they answer."""

from perdure.models.hf.chat_template import END_THINK, THINK
from perdure.models.network import TextFormat


def as_trained(response: str, text: TextFormat) -> str:
    """The response with its thought laid out as the model's chat template has it. Without one, the thought is empty."""
    if text.around_thought is None:
        return response
    thought, _, answer = response.rpartition(END_THINK)
    before, between = text.around_thought
    return before + thought.strip().removeprefix(THINK).lstrip() + between + answer.lstrip("\n")


def as_scored(response: str, text: TextFormat) -> str:
    """What follows the thought. Where decoding drops `</think>` as a special token, the thought has to count too."""
    if END_THINK in text.tokenizer.all_special_tokens:
        return response.replace(THINK, "").replace(END_THINK, "").strip()
    return response.rpartition(END_THINK)[2].strip()
