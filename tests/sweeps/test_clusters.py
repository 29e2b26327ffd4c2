"""Ray and Submitit for real, on this machine. In each, one job is pre-empted and has to come back."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import perdure
from perdure.storage.folder import RunFolder
from perdure.sweeps.launchers.on_slurm import SlurmLauncher
from perdure.sweeps.manifest import SweepJob
from support import CONF, QUICK, Command, assert_same_run, result, wait_for

SWEEP = ["run", "-m", "--config-dir", CONF, *QUICK, "trainer.accelerator=cpu", "method=faulty", "method.notes=notes"]
ISOLATED = ["unshare", "--net", "--map-root-user", sys.executable, str(Path(CONF).parent / "loopback.py")]


def test_ray():
    # Ray looks for outside addresses when it starts, so it gets a network that has none.
    if not shutil.which("unshare") or subprocess.run([*ISOLATED, "true"], capture_output=True).returncode:
        pytest.skip("needs a network namespace to keep Ray off the network")
    notes = f"method.notes='{Path('notes').absolute()}'"
    command = [sys.executable, "-m", "perdure", *SWEEP, notes, "hydra/launcher=ray", "method.fault=SIGTERM,raise"]
    environment = os.environ | {"RAY_USAGE_STATS_ENABLED": "0"}
    done = subprocess.run(
        [*ISOLATED, *command, "out=sweep"], capture_output=True, text=True, env=environment, timeout=400
    )
    assert done.returncode == 1, done.stderr
    preempted, failed = sorted(Path("sweep").glob("0*"))
    assert "Continuing from step 31" in (preempted / "log.txt").read_text()
    assert_same_run(preempted, perdure.run(QUICK)["folder"])
    assert result(failed)["error"] == "ZeroDivisionError: on cue"
    assert (failed / "log.txt").read_text().count("Traceback") == 1, "a job that fails is not retried"


def test_submitit():
    launcher = ["hydra/launcher=slurm", "hydra.launcher.executor=local"]
    command = Command(*SWEEP, *launcher, "method.fault=wait", "method.start=0", "method.steps=99", "out=sweep")
    note = Path("notes/waiting-0")
    pids = []
    wait_for(lambda: note.exists() and (pids.append(note.read_text()) or pids[-1]))
    psutil.Process(int(pids[-1])).parent().send_signal(signal.SIGUSR2)  # Slurm's warning
    job = Path("sweep/000")
    wait_for(lambda: "Stopped by SIGTERM" in (job / "log.txt").read_text())
    Path("notes/go").touch()
    command.expect(0)
    assert "Continuing from step" in (job / "log.txt").read_text()
    assert_same_run(job, perdure.run(QUICK)["folder"])


def test_what_slurm_is_asked_for_and_a_job_that_outlived_its_sweep(tmp_path, monkeypatch):
    """Against stand-ins for sbatch and squeue."""
    scripts = {"sbatch": 'cat "$1" >> submitted; echo Submitted batch job 7', "squeue": "cat queue", "srun": ""}
    for name, body in scripts.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    trainer = {"devices": 4, "num_nodes": 2, "accelerator": "auto"}
    job = SweepJob({}, {"trainer": trainer}, RunFolder(tmp_path / "000_a"))

    def submit():
        launcher = SlurmLauncher(partition="long", sbatch={"account": "lab"}, poll_seconds=1e-9)
        launcher.prepare([job], 0, False)
        launcher.submit([job])
        return launcher

    Path("queue").write_text("RUNNING someone else's job\n")
    submit()
    script = Path("submitted").read_text()
    for option in ("nodes=2", "ntasks-per-node=4", "gpus-per-node=4", "partition=long", "account=lab", "requeue"):
        assert f"#SBATCH --{option}\n" in script
    Path("queue").write_text(f"RUNNING {Path('000_a/slurm/name').read_text()}\n")
    launcher = submit()
    assert Path("submitted").read_text() == script, "it is watched, not submitted again"
    assert (launcher.poll(0), launcher.running()) == ({}, {"000_a"})
    Path("queue").unlink()
    assert not launcher.poll(0), "a failing squeue ends no job"
    Path("queue").touch()
    assert list(launcher.poll(0)) == ["000_a"]

    (tmp_path / "sbatch").write_text("#!/bin/sh\necho 'Invalid generic resource (gres) specification' >&2; exit 1\n")
    with pytest.raises(perdure.RunError, match=r"gres.* set trainer\.accelerator=cpu"):
        submit()
