"""`perdure check`"""

import argparse
from typing import Any

from perdure.system.errors import RunError, check_choice


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        "perdure check", description="Test this machine's devices on tiny random models, with no download."
    )
    parser.add_argument("--json", action="store_true", help="print JSON and nothing else")
    parser.add_argument("--only", metavar="NAME", nargs="+", action="extend", help="make these checks, and no others")
    flags = parser.parse_args(arguments)

    from perdure.selftest.suite import NAMES, run_checks
    from perdure.storage.files import to_json

    for name in flags.only or ():
        check_choice("--only", name, NAMES)

    def show(row: dict[str, Any]) -> None:
        if not flags.json:
            print(f"{row['name']:18}{row['status']:9}{row['seconds']:6.1f} s  {row['detail']}", flush=True)

    report = run_checks(flags.only or NAMES, show)
    if flags.json:
        print(to_json(report), end="")
    else:
        versions = ", ".join(f"{name} {version}" for name, version in report["versions"].items())
        print(f"\nDevices: {', '.join(report['devices'])}. Versions: {versions}.")
        if report["devices"] == ["cpu"]:
            print("PyTorch sees no GPU, so the CPU was compared with itself.")
    if failed := [row["name"] for row in report["checks"] if row["status"] == "failed"]:
        raise RunError(f"These checks failed: {', '.join(failed)}.")
