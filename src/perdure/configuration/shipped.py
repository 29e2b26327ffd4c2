"""Where the shipped config files are. Imports nothing heavy, so that `perdure list` is instant."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries the folders inside the package. An editable install runs from the checkout, and has to read
# them there: the copy that it leaves in site-packages goes stale.
ROOT = _PACKAGE / "_shipped" if (_PACKAGE / "_shipped").is_dir() else _PACKAGE.parents[1]
CONF = ROOT / "conf"
#: The groups that have a top-level folder of their own.
TOP_LEVEL = {"experiment": ROOT / "experiments", "sweep": ROOT / "sweeps"}


def groups() -> list[str]:
    """The groups in the root config's defaults list, in its order."""
    import yaml

    defaults = yaml.safe_load((CONF / "config.yaml").read_text(encoding="utf-8"))["defaults"]
    return [group for entry in defaults if isinstance(entry, dict) for group in entry]


def options(group: str) -> dict[str, str]:
    """Each option of a group, with the first comment line of its file."""
    described = {}
    for path in sorted(TOP_LEVEL.get(group, CONF / group).glob("[!_]*.yaml")):
        lines = path.read_text(encoding="utf-8").splitlines()
        described[path.stem] = next((line[2:] for line in lines if line.startswith("# ") and line[2] != "@"), "")
    return described


def has(group: str, option: str) -> bool:
    return (TOP_LEVEL.get(group, CONF / group) / f"{option}.yaml").is_file()


def options_with(group: str, key: str) -> list[str]:
    """Those whose own file sets the key."""
    texts = {option: (CONF / group / f"{option}.yaml").read_text(encoding="utf-8") for option in options(group)}
    return [option for option, text in texts.items() if f"\n{key}:" in text]
