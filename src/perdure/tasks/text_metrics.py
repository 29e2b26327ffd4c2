"""Scores of a generated text against its reference, from 0 to 1."""

import re

# Words and numbers in any script; in those written without spaces, single characters.
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W_{_UNSPACED}]+")


def exact_match(prediction: str, reference: str) -> float:
    """Equal but for white space. Case and punctuation count."""
    return float(prediction.split() == reference.split())


def rouge_l(prediction: str, reference: str) -> float:
    """The F1 of the longest common subsequence of lower-cased words (Lin 2004), without stemming.

    On English it equals the rouge-score package, which drops every letter outside a to z.
    """
    ours, theirs = (_WORD.findall(text.lower()) for text in (prediction, reference))
    if not theirs:  # a reference such as "+"
        return exact_match(prediction, reference)
    lengths = [0] * (len(theirs) + 1)
    for word in ours:
        previous = lengths.copy()
        for j, other in enumerate(theirs):
            lengths[j + 1] = previous[j] + 1 if word == other else max(previous[j + 1], lengths[j])
    return 2 * lengths[-1] / (len(ours) + len(theirs))


METRICS = {"exact_match": exact_match, "rouge_l": rouge_l}
