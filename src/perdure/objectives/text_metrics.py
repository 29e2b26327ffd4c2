"""Scores of a generated text against its reference, from 0 to 1."""

import unicodedata
from collections.abc import Callable

import regex

from perdure.errors import InputError, check_choice, imported

# Words and numbers in any script, with their vowel signs and accents. In scripts that are written without spaces,
# single characters: Thai, Japanese kana, Chinese, Lao, Khmer and Burmese.
_SINGLE = r"\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff\u0e80-\u0eff\u1780-\u17d3\u1000-\u103f"
_WORD = regex.compile(rf"(?V1)[{_SINGLE}]|[[\p{{L}}\p{{N}}]--[{_SINGLE}]][[\p{{L}}\p{{N}}\p{{M}}]--[{_SINGLE}]]*")


def exact_match(prediction: str, reference: str) -> float:
    """Equal but for white space, and for whether an accent is stored composed. Case and punctuation count."""
    return float(_composed(prediction).split() == _composed(reference).split())


def rouge_l(prediction: str, reference: str) -> float:
    """The F1 of the longest common subsequence of lower-cased words (Lin 2004), without stemming.

    On English it equals the rouge-score package, which drops every letter outside a to z.
    """
    ours, theirs = (_WORD.findall(_composed(text.lower())) for text in (prediction, reference))
    if not theirs:  # a reference such as "+"
        return exact_match(prediction, reference)
    lengths = [0] * (len(theirs) + 1)
    for word in ours:
        previous = lengths.copy()
        for j, other in enumerate(theirs):
            lengths[j + 1] = previous[j] + 1 if word == other else max(previous[j + 1], lengths[j])
    return 2 * lengths[-1] / (len(ours) + len(theirs))


def _composed(text: str) -> str:
    return unicodedata.normalize("NFC", text)


METRICS = {"exact_match": exact_match, "rouge_l": rouge_l}


def metric_function(name: str) -> Callable[[str, str], float]:
    """A shipped metric by its name, or the user's own function of a prediction and a reference by its dotted path."""
    if "." not in name:
        check_choice("benchmark.metric", name, METRICS)
        return METRICS[name]
    if not callable(function := imported("benchmark.metric", name)):
        raise InputError(f"benchmark.metric={name} must be a function of a prediction and a reference.")
    return function
