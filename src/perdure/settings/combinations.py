"""The settings of `method=a+b`, in which each member has a section of its own: `method.a`, `method.b`."""

from collections.abc import Mapping
from typing import Any

COMBINED = "perdure.method_api.combined.Combined"


def member_sections(method: Mapping[str, Any]) -> dict[str, Any]:
    """Each member's section by its name. A method that is alone has the name ""."""
    if method.get("_target_") != COMBINED:
        return {"": method}
    return {name: section for name, section in method.items() if name != "_target_"}


def member_key(name: str) -> str:
    return f"method.{name}" if name else "method"


def auto_strength_keys(method: Any) -> list[str]:
    """The keys of the members whose strength the run is to find itself."""
    sections = member_sections(method) if isinstance(method, Mapping) else {}
    return [member_key(name) for name, section in sections.items() if _is_auto(section)]


def with_auto_strength_as(method: Mapping[str, Any], strength: float) -> dict[str, Any]:
    """The section with this number wherever it has `strength: auto`."""
    sections = member_sections(method)
    found = {name: {**own, "strength": strength} for name, own in sections.items() if _is_auto(own)}
    return found.get("", {**method, **found})


def _is_auto(section: Any) -> bool:
    return isinstance(section, Mapping) and section.get("strength") == "auto"
