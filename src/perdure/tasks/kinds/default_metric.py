"""The metric of a task's responses, when the user names none."""

from collections import Counter
from collections.abc import Iterable

from perdure.data.texts import TextRows
from perdure.metrics.text import words
from perdure.models.hf.chat_template import END_THINK

_SHORT_WORDS = 5  # the most in an answer that there are only a few ways to word
_SAMPLED_ROWS = 2000  # of each split


def default_metric(splits: Iterable[TextRows]) -> str:
    """Choose exact match if at least half of the answers can be matched word for word, and otherwise ROUGE-L.

    An answer can be matched if it is short, or if other prompts have the same one, as with labels or stock replies.
    """
    rows = {tuple(record.items()) for split in splits for record in split.spread(_SAMPLED_ROWS).records()}
    answers = Counter(dict(row).get("response", "").rpartition(END_THINK)[2].strip() for row in rows)
    matchable = sum(count for answer, count in answers.items() if count > 1 or len(words(answer)) <= _SHORT_WORDS)
    return "exact_match" if 2 * matchable >= len(rows) else "rouge_l"
