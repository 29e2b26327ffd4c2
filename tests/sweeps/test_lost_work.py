"""Neither a reader that goes away nor a job that hangs costs a run its work."""

import multiprocessing
import os
import signal
import time
from pathlib import Path

import pytest

import perdure
from perdure.storage.folder import RunFolder
from perdure.sweeps.launchers.watched_job import WatchedJob
from support import CONF, QUICK, Command, assert_same_run, lose_the_reader, result, wait_for

HANGS_IN_TASK_1 = ["--config-dir", CONF, "method=faulty", "method.task=perm1", "method.notes=notes"]


@pytest.mark.parametrize("devices", [1, 2])
def test_a_run_trains_on_when_nobody_reads_it(devices):
    noisy = [*QUICK, "replay.balanced=true", "trainer.accelerator=cpu", f"trainer.devices={devices}"]
    Command("run", *noisy, "out=run", prepare=lose_the_reader).expect(0)
    assert result("run")["status"] == "finished" and result("run")["steps"]["taken"] == 40


def test_so_does_online_learning():
    perdure.run([*QUICK, "out=run"])
    Path("rows.jsonl").write_text(f'not JSON\n{{"x": {[0.5] * 64}, "label": 1, "quality": 1}}\n')
    Command("adapt", "run", "rows.jsonl", "--out", "adapted", prepare=lose_the_reader).expect(0)
    assert result("adapted")["online"]["examples"] == 1


def test_a_hung_job_is_retried_and_the_job_that_waits_for_it_says_so():
    limits = ["hydra.launcher.devices=2", "hydra.launcher.stall_seconds=6"]
    command = Command(
        "run", "-m", *HANGS_IN_TASK_1, *QUICK, *limits, "method.fault=SIGSTOP", "method.strength=1,9", "out=s"
    )
    command.expect(0)
    assert " is waiting for job 00" in command.err and "to finish task 1" in command.err
    assert command.err.count("made no progress for hydra.launcher.stall_seconds=6") == 1
    assert sum("Waiting for job" in log.read_text() for log in Path("s").glob("0*/log.txt")) >= 1
    for job, strength in zip(sorted(Path("s").glob("0*")), (1, 9), strict=True):
        assert_same_run(job, perdure.run([*QUICK, f"method.strength={strength}"])["folder"])


def test_a_sweep_stops_in_time_although_a_job_hangs():
    limits = ["hydra.launcher.devices=2", "hydra.launcher.stop_seconds=2"]
    command = Command(
        "run", "-m", *HANGS_IN_TASK_1, *QUICK, *limits, "method.fault=hang", "method.strength=1,9", "out=s"
    )
    wait_for(Path("notes/hanging").exists)
    wait_for(lambda: "is waiting for" in command.err)
    hung, asked = int(Path("notes/hanging").read_text()), time.monotonic()
    os.kill(command.process.pid, signal.SIGHUP)
    assert command.wait(60) == 128 + signal.SIGHUP and time.monotonic() - asked < 30
    assert "have 2 s to save" in command.err and "did not save in time" in command.err
    with pytest.raises(ProcessLookupError):
        os.kill(hung, 0)


def test_a_job_that_always_stalls_is_given_up():
    def start_one_that_hangs(path):
        process = multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,))
        process.start()
        return process

    Path("job").mkdir()
    assert WatchedJob(Path("job"), 0.5, start_one_that_hangs).wait() == 1
    assert RunFolder(Path("job")).log.read_text().count("made no progress") == 3
    assert "has had its 2 retries" in result("job")["error"]
