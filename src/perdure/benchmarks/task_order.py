"""The default order of tasks that are named after dates or numbers."""

import re
from contextlib import suppress
from datetime import datetime

from dateutil import parser

from perdure.system.errors import InputError

# It supplies what a name leaves out. It is a Monday in a leap year, so that weekdays and 29 February are read rightly.
_NO_DATE = datetime(1624, 1, 1)
_YEAR = re.compile(r"(?<!\d)(19|20)\d\d(?!\d)")
_DAY_OR_MONTH_FIRST = re.compile(r"(\d\d?)[-/. ]\d\d?(?![\d:])")
_MONTH_AND_TWO_DIGITS = re.compile(r"[a-z]+\W*\d\d", re.IGNORECASE)  # Nov-23 may be a day or a month


def in_time_order(names: list[str], refuse_ambiguous: bool) -> list[str]:
    """`names`, which are in natural order, by their dates or values if they have any. Those without come last."""
    for texts in (names, _without_shared_words(names)):
        orders = []
        for dates in _readings(dict(zip(names, texts, strict=True))):
            orders.append([*sorted(dates, key=dates.__getitem__), *(name for name in names if name not in dates)])
            months = {date.month for date in dates.values() if date.year == _NO_DATE.year}
            if {1, 12} <= months and len(months) < 12:  # they may run over the turn of a year
                orders.append(orders[-1][::-1])
        if refuse_ambiguous and any(order != orders[0] for order in orders):
            raise InputError(
                f"The order in time of the tasks {', '.join(names[:4])}{', …' * (len(names) > 4)} is ambiguous, as "
                "their dates can be read in more than one way. Write them like 2024-02-01 or 2024-02, or list the "
                "tasks in benchmark.order."
            )
        if orders:
            return orders[0]
        # 1.10 beside 1.9 is a version or a month, for which the natural order is right.
        if all(re.fullmatch(r"-?\d+(\.0|\.\d*[1-9])?(e-?\d+)?", text) for text in texts):
            return [name for _, name in sorted(zip(map(float, texts), names, strict=True))]
    return names


def _readings(texts: dict[str, str]) -> list[dict[str, datetime]]:
    """The date of each name, for every way of reading them that fits the most names. None if most are no dates."""
    readings = [
        {name: date for name, text in texts.items() if (date := _date(text, day_first))} for day_first in (False, True)
    ]
    most = max(map(len, readings))
    return [dates for dates in readings if len(dates) == most > len(texts) / 2]


def _date(text: str, day_first: bool) -> datetime | None:
    text = re.sub(r"_|(?<=\d)\.(?=\d)", "-", text)
    # The parser would take nearly any number for a day, as in t1 or 3-4.
    if not (_YEAR.search(text) or re.search(r"[a-z]{3}|\d+[-/]\d+[-/]\d+|\d\d/\d\d", text, re.IGNORECASE)):
        return None
    if day_first and _MONTH_AND_TWO_DIGITS.fullmatch(text):
        text = f"1 {text}"
    leading = _DAY_OR_MONTH_FIRST.match(text)
    with suppress(ValueError, OverflowError):
        date = parser.parse(text, default=_NO_DATE, dayfirst=day_first and bool(leading), ignoretz=True)
        # It swaps the day and the month where that makes a valid date, which would mix two readings.
        if not leading or int(leading[1]) == (date.day if day_first else date.month):
            return date
    return None


def _without_shared_words(names: list[str]) -> list[str]:
    """sales_Nov_2023 and sales_Jan_2024 lose "sales". Q4 2023 and Q1 2024 lose "Q", and so sort as months do."""
    word = re.compile(r"[^\W\d_]+")
    shared = set.intersection(*(set(word.findall(name)) for name in names))
    stripped = (word.sub(lambda found: "" if found[0] in shared else found[0], name) for name in names)
    return [bare if bare == name else bare.strip(" _-=.") for bare, name in zip(stripped, names, strict=True)]
