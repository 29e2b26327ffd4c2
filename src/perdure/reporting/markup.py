"""Pieces of HTML. All text is escaped here, and nowhere else."""

from collections.abc import Mapping, Sequence
from html import escape

from perdure.reporting.cells import Table


def heading(title: str) -> str:
    return f"<h2>{escape(title)}</h2>"


def paragraph(*lines: str) -> str:
    return f"<p>{' '.join(map(escape, lines))}</p>"


def warnings(lines: Sequence[str]) -> str:
    items = "".join(f"<li>{escape(line)}</li>" for line in lines)
    return f'<ul class="warnings">{items}</ul>' if lines else ""


def table(content: Table) -> str:
    def row(cells: list[str], tag: str) -> str:
        kinds = (' class="name"' if column < content.left else "" for column in range(len(cells)))
        return (
            "<tr>"
            + "".join(f"<{tag}{k}>{escape(cell)}</{tag}>" for k, cell in zip(kinds, cells, strict=True))
            + "</tr>"
        )

    body = "".join(row(cells, "td") for cells in content.rows[1:])
    caption = paragraph(content.caption) if content.caption else ""
    head = row(content.rows[0], "th")
    return f'{caption}<div class="scroll"><table><thead>{head}</thead><tbody>{body}</tbody></table></div>'


def cards(entries: Mapping[str, Mapping[str, str]]) -> str:
    """For each title, some texts by their name. Unlike a table's cells, they wrap."""

    def card(title: str, fields: Mapping[str, str]) -> str:
        items = "".join(f"<dt>{escape(name)}</dt><dd>{escape(value)}</dd>" for name, value in fields.items())
        return f"<article><b>{escape(title)}</b><dl>{items}</dl></article>"

    return f'<div class="cards">{"".join(card(title, fields) for title, fields in entries.items())}</div>'


def links(entries: Mapping[str, Mapping[str, str]]) -> str:
    """For each name, some addresses by their text."""
    items = (
        f"<li>{escape(name)}: " + ", ".join(f'<a href="{escape(to)}">{escape(text)}</a>' for text, to in own.items())
        for name, own in entries.items()
    )
    return f"<ul>{'</li>'.join(items)}</li></ul>"


def folded(summary: str, inner: str) -> str:
    return f"<details><summary>{escape(summary)}</summary>{inner}</details>"
