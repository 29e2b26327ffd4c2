"""The settings of `method=a+b`, in which each member has a section of its own: `method.a`, `method.b`."""

from collections.abc import Mapping
from typing import Any

COMBINED = "perdure.plugins.combined.Combined"


def member_sections(method: Mapping[str, Any]) -> dict[str, Any]:
    """Each member's section by its name. A method that is alone has the name ""."""
    if method.get("_target_") != COMBINED:
        return {"": method}
    return {name: section for name, section in method.items() if name != "_target_"}


def member_key(name: str) -> str:
    return f"method.{name}" if name else "method"


def carried_state(before: Mapping[str, Any], state: Any, now: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """What the method section `now` can use of the `state` that the section `before` left.

    Also the keys of the members that have settings, and so presumably state, but find none of their class there.
    """
    stored = {old["_target_"]: state.get(name, {}) if name else state for name, old in member_sections(before).items()}
    sections = member_sections(now)
    carried = {name: stored.get(section["_target_"], {}) for name, section in sections.items()}
    new = [name for name, section in sections.items() if section["_target_"] not in stored and len(section) > 1]
    return carried.get("", carried), list(map(member_key, new))
