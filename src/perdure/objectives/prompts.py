"""From a row and a template to the tokens of a prompt and a response."""

import re
from collections.abc import Mapping, Sequence

from perdure.errors import InputError, suggest
from perdure.models.network import Network

_PLACEHOLDER = re.compile(r"\{(\w+)\}")


def fill(template: str, values: Mapping[str, str]) -> str:
    """In one pass, so that braces in a user's text stay text."""
    return _PLACEHOLDER.sub(lambda name: values.get(name[1], name[0]), template)


def choose_template(given: str | None, inputs: Sequence[str], labelled: bool, scenario: str) -> str:
    """Only the task scenario may tell the model which task a row is from, by name or by its options."""
    extras = ["task"] if scenario == "task" else []
    if labelled and scenario != "class":
        extras.append("options")
    if given is None:
        # The instruction comes last: with it first, an untrained flan-t5-small just repeats the task's name.
        wording = {"task": "Task: {task}.", "options": "Choose one of these options: {options}"}
        instruction = " ".join(wording[name] for name in extras) if labelled else ""
        return "\n".join(filter(None, [*(f"{{{name}}}" for name in inputs), instruction, "Answer:"]))
    template = given.replace("\\n", "\n")
    used = _PLACEHOLDER.findall(template)
    for name in used:
        if name not in (*inputs, *extras):
            raise InputError(
                f"benchmark.prompt has {{{name}}}, which these rows do not offer with scenario={scenario}. "
                + suggest(name, [*inputs, *extras])
            )
    if lacking := set(inputs) - set(used):
        raise InputError(f"benchmark.prompt lacks {{{min(lacking)}}}, so the model would never see it. Add it.")
    return template


def response_tokens(network: Network, responses: Sequence[str], template: str) -> list[list[int]]:
    """Each ends in the end token, so that the model learns to stop."""
    if network.text.encoder_decoder:
        rows = network.tokenizer(text_target=list(responses), verbose=False)["input_ids"]
    else:
        space = "" if network.text.chat or template[-1].isspace() else " "
        rows = _plain(network, [space + response for response in responses])
    return [row if row[-1:] == [network.text.end_id] else [*row, network.text.end_id] for row in rows]


def prompt_tokens(
    network: Network, template: str, constants: Mapping[str, str], rows: list[dict[str, str]], limit: int
) -> tuple[list[list[int]], int]:
    """The prompts, and how many were shortened. Only a row's own texts are cut, never the words round them."""

    def encode(chosen: list[dict[str, str]]) -> list[list[int]]:
        texts = [fill(template, {**constants, **row}) for row in chosen]
        if not network.text.chat:
            return opening_tokens(network, texts)
        chats = [[{"role": "user", "content": text}] for text in texts]
        return _plain(network, network.tokenizer.apply_chat_template(chats, tokenize=False, add_generation_prompt=True))

    prompts = encode(rows)
    too_long = [index for index, prompt in enumerate(prompts) if len(prompt) > limit]
    for index in too_long:
        row = dict(rows[index])
        while (excess := len(prompts[index]) - limit) > 0:
            name = max(row, key=lambda key: len(row[key]))
            row[name] = _shorten(network, row[name], excess, keep_end=name == "prompt", share=len(row))
            if not row[name]:
                raise InputError(
                    f"A prompt may have {limit} tokens, which leaves no room for a row's text beside the template "
                    "and the response. Raise model.max_length, or shorten benchmark.prompt or the response."
                )
            (prompts[index],) = encode([row])
    return prompts, len(too_long)


def opening_tokens(network: Network, texts: list[str]) -> list[list[int]]:
    """With the tokenizer's special tokens; for a causal model, without those that would close the text."""
    output = network.tokenizer(texts, return_special_tokens_mask=True, verbose=False)
    rows = output["input_ids"]
    for row, special in zip(rows, output["special_tokens_mask"], strict=True):
        while not network.text.encoder_decoder and len(row) > 1 and special[len(row) - 1]:
            row.pop()
    return rows


def _plain(network: Network, texts: Sequence[str]) -> list[list[int]]:
    return network.tokenizer(list(texts), add_special_tokens=False, verbose=False)["input_ids"]


def _shorten(network: Network, text: str, excess: int, keep_end: bool, share: int) -> str:
    """A prompt loses its start, as its question comes last. Of two texts the longer loses at most half at a time."""
    spans = [(position, position + 1) for position in range(len(text))]
    if network.tokenizer.is_fast:
        spans = network.tokenizer(text, add_special_tokens=False, verbose=False).encodings[0].offsets
    drop = min(excess, max(1, len(spans) // share))
    if drop >= len(spans):
        return ""
    return text[max(1, spans[drop][0]) :] if keep_end else text[: min(len(text) - 1, spans[-drop - 1][1])]
