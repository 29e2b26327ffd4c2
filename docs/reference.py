"""Write reference.md from the schemas and from the comments in conf/: `make docs`."""

import json
import pydoc
import re
from collections.abc import Iterator
from pathlib import Path

import yaml

from perdure.configuration import shipped
from perdure.configuration.loader import COMPONENT_GROUPS
from perdure.online.settings import Stream
from perdure.runs.config import RunConfig
from perdure.schema import defaults as values_of

PAGE = Path(__file__).with_suffix(".md")
SECTIONS = ("train", "replay", "evaluation", "probes", "trainer", "checkpoint")
INTRODUCTION = """# Every key

The defaults are those of `experiment=none`; [an experiment or a preset changes some](configuration.md#what-wins),
and those marked "tuned" are looked up by experiment. `perdure list` describes each group's options, and
`perdure run --cfg job --resolve …` shows what a command would use.
"""


def defaults(schema: type) -> dict[str, str]:
    return {name: shown(value) for name, value in values_of(schema).items()}


def shown(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def comments(text: str, indent: str = " *") -> dict[str, str]:
    return dict(re.findall(rf"^{indent}(\w+):.*? # (.+)$", text, re.M))


def with_includes(file: Path) -> str:
    text = file.read_text()
    included = [name for name in yaml.safe_load(text).get("defaults", ()) if name != "_self_"]
    return "\n".join([*(with_includes(file.with_stem(name)) for name in included), text])


def table(*rows: list[str]) -> str:
    lines = [rows[0], ["---"] * len(rows[0]), *rows[1:]]
    return "\n".join(f"| {' | '.join(cell.replace('|', '&#124;') for cell in line)} |" for line in lines)


def plain_sections() -> Iterator[list[str]]:
    root = (shipped.CONF / "config.yaml").read_text()
    values = values_of(RunConfig) | {"per_task": None}
    for key, meaning in comments(root, "").items():
        if key in values and key not in (*SECTIONS, "online"):
            yield [f"`{key}`", f"`{shown(values[key])}`", meaning]
    for name, schema in {**{name: RunConfig.__annotations__[name] for name in SECTIONS}, "online": Stream}.items():
        meanings = comments(re.search(rf"^{name}:.*?\n\n", root, re.M | re.S)[0])
        yield from ([f"`{name}.{key}`", f"`{value}`", meanings[key]] for key, value in defaults(schema).items())


def group(name: str) -> str:
    options, rows = shipped.options(name), {}
    for option in options:
        text = with_includes(shipped.CONF / name / f"{option}.yaml")
        for key, value in defaults(pydoc.locate(re.search(r"_target_: (\S+)", text)[1])).items():
            tuned = re.search(rf"^ *{key}: \$\{{perdure.tuned", text, re.M)
            rows.setdefault(key, {}).setdefault((value + " (tuned)" * bool(tuned), comments(text)[key]), []).append(
                option
            )
    lines = [
        [
            f"`{name.replace('/', '.')}.{key}`",
            "all" if users == list(options) else ", ".join(users),
            f"`{value}`",
            meaning,
        ]
        for key, variants in rows.items()
        for (value, meaning), users in variants.items()
    ]
    return (
        f"## {name}\n\n{', '.join(f'`{o}`' for o in options)}\n\n{table(['Key', 'Of', 'Default', 'Meaning'], *lines)}\n"
    )


def page() -> str:
    groups = map(group, (*COMPONENT_GROUPS, "hydra/launcher", "hydra/sweeper"))
    return "\n".join([INTRODUCTION, table(["Key", "Default", "Meaning"], *plain_sections()) + "\n", *groups])


if __name__ == "__main__":
    PAGE.write_text(page())
