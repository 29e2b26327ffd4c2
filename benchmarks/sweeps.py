"""How soon a sweep of 1,000 jobs starts its first, and what successive halving saves. For Linux.

python benchmarks/sweeps.py planning
python benchmarks/sweeps.py halving
"""

import ctypes
import os
import resource
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from perdure.analysis.comparison import compare_folders

RUN = [sys.executable, "-m", "perdure", "run", "-m", "tracker=none", "hydra.launcher.devices=1"]
#: With which the table on halving in docs/sweeps.md was measured.
AS_MEASURED = ["train.equal_steps=false", "method.every=10", "method.directions=16", "method.shrinkage=0"]
LARGE_SWEEPS = {
    "1,000 seeds": ["seed=range(1000)"],
    "200 strengths of 5 methods": ["method=ewc_pp,ewc,online_ewc,si,lwf", "method.strength=range(1,201)"],
}
_PR_SET_CHILD_SUBREAPER = 36


def cpu_seconds_of_ended_processes() -> float:
    """It waits for the fork server, which outlives its sweep, and whose time includes that of the jobs."""
    with suppress(ChildProcessError):
        while True:
            os.wait()
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def planning(scratch: Path) -> None:
    for number, (name, overrides) in enumerate(LARGE_SWEEPS.items()):
        began = time.perf_counter()
        command = [*RUN, *overrides, f"out={scratch / str(number)}"]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as sweep:
            assert sweep.stderr is not None
            if not any("] running" in line for line in sweep.stderr):
                sys.exit(f"No job started: {' '.join(command)}")
            seconds, process = time.perf_counter() - began, psutil.Process(sweep.pid)
            cpu = sum(sum(one.cpu_times()[:4]) for one in (process, *process.children(recursive=True)))
            sweep.terminate()
            sweep.communicate()
        print(f"{name}: the first job runs after {seconds:.1f} s, and {cpu:.1f} s of CPU time in all processes")
        cpu_seconds_of_ended_processes()


def halving(scratch: Path) -> None:
    for sweeper in ("halving", "grid"):
        before, out = cpu_seconds_of_ended_processes(), scratch / sweeper
        subprocess.run([*RUN, "sweep=halving", *AS_MEASURED, f"hydra/sweeper={sweeper}", f"out={out}"], check=True)
        seconds = cpu_seconds_of_ended_processes() - before
        (section,) = compare_folders([out]).sections
        winner, best = section.groups[0], max(group.metrics["average"].mean for group in section.groups)
        print(
            f"{sweeper}: {seconds:.0f} s of CPU time; {len(section.groups)} settings finished; the first is "
            f"{winner.shown(section.keys)}, with {winner.validation['average'].mean:.4f} on validation and "
            f"{winner.metrics['average'].mean:.4f} on test data; the highest test score is {best:.4f}",
            flush=True,
        )


ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)  # so that orphans, and with them their times, come here
with tempfile.TemporaryDirectory() as folder:
    {"planning": planning, "halving": halving}[sys.argv[1]](Path(folder))
