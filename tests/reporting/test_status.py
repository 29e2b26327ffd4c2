"""A run's stored page, in each state that it can be left in."""

import re
import shutil
from pathlib import Path

import pytest

import perdure
from browsing import address
from made_up import step_lines, write_run
from perdure.distributed import memory
from perdure.reporting.pages import of_run
from perdure.reporting.pages.writing import record_failure, run_report, write_run_report
from perdure.runs.loop import TaskLoop
from perdure.storage.folder import RunFolder, locked
from perdure.storage.liveness import SIGN_OF_LIFE
from support import QUICK, interrupt, perdure_says, result

STORED = Path(__file__).parents[1] / "stored"


def words(html):
    """The text of a page, as a browser without scripts has it."""
    return " ".join(re.sub("<[^>]+>", " ", re.search("<noscript>(.*)</noscript>", html, re.DOTALL)[1]).split())


@pytest.mark.browser
def test_after_a_stop_a_resume_and_a_kill_the_page_tells_of_the_kill(tab, monkeypatch, capsys):
    def copy_as_a_kill_leaves_it(loop, context, after_step=TaskLoop.after_step):
        if (step := loop.recorder.record.step) in (8, 25):
            shutil.copytree("run", f"killed-at-{step}")
        after_step(loop, context)

    interrupt([*QUICK, "out=run"], step=7)
    assert "Interrupted by SIGTERM at step 7." in words(Path("run/report.html").read_text())
    monkeypatch.setattr(TaskLoop, "after_step", copy_as_a_kill_leaves_it)
    perdure_says(capsys, "resume", "run")
    assert words(Path("run/report.html").read_text()).startswith("Finished at step 40.")
    assert not any("Interrupted" in Path(f"killed-at-{step}/report.html").read_text() for step in (8, 25))

    sign, banner = Path("killed-at-25", SIGN_OF_LIFE), tab.page.locator(".banner:visible")
    sign.write_text(re.sub(r'"time": \d+', '"time": 9999999999', sign.read_text()))
    tab.open(address("killed-at-25/report.html"))
    assert re.match("It was running at step 20 when this page was written.*perdure resume", banner.text_content())
    sign.write_text(sign.read_text().replace("9999999999", "1"))
    tab.open(address("killed-at-25/report.html"))
    tab.page.get_by_text("Killed.", exact=True).wait_for()
    progress = "at step 20, and its checkpoint may be later. Tasks done: 1 of 2"
    assert re.search(f"Finish it with perdure resume DIR.*{progress}", banner.text_content())
    assert f"{result('run')['matrix'][0][0]:.3f}" in tab.page.locator("table").first.inner_text()


@pytest.mark.browser
def test_a_diverged_run_shows_its_peak_of_memory(tab, monkeypatch):
    monkeypatch.setattr(memory, "peak_bytes", lambda: 123_000_000)
    with pytest.raises(perdure.RunError, match="diverged"):
        perdure.run([*QUICK, "method=finetune", "optimizer=sgd", "optimizer.lr=1e12", "guard=none", "out=run"])
    assert result("run")["cost"]["peak_memory_bytes"] == 123_000_000
    assert "matrix" not in tab.open(address("run/report.html"))
    assert "Peak memory: 123 MB." in tab.page.locator(".banner").text_content()
    assert "loss is not finite are left out" in tab.page.locator("figure[data-name=loss]").text_content()


def test_what_was_not_measured_is_left_out():
    failed = write_run("run", 0, 0.5, status="failed")  # as an earlier release wrote it
    adapted = RunFolder(Path(shutil.copytree(STORED / "format1" / "adapted", "adapted")))
    for folder, headline in ((failed, "Failed at step 10."), (adapted, "Saved after 3 examples.")):
        shown = words(run_report(folder, folder.read_result()))
        assert shown.startswith(headline) and "Peak memory" not in shown and "Time:" not in shown


def test_a_failure_that_is_seen_from_outside_replaces_the_page():
    folder = write_run("run", 0, 0.5, status="running")
    so_far = folder.read_result()
    so_far["cost"]["peak_memory_bytes"] = 5_000_000
    folder.write_result(so_far)
    folder.events.write_text("".join(step_lines(range(1, 31))))
    write_run_report(folder, so_far)
    with locked(folder.path):
        record_failure(folder, "it is still being written")
        assert words(run_report(folder, so_far)).startswith("It was running at step 30 when this page was written.")
    assert folder.has_status("running")
    record_failure(folder, "killed by SIGKILL")
    shown = words(folder.report.read_text())
    assert shown.startswith("Failed at step 30. killed by SIGKILL") and "was running" not in shown
    assert "only up to its last save, at step 10. Peak memory: 5 MB." in shown


def test_a_page_that_cannot_be_drawn_does_not_leave_an_earlier_one(monkeypatch):
    folder = write_run("run", 0, 0.5, status="running")
    write_run_report(folder, folder.read_result())
    assert folder.report.exists()
    monkeypatch.setattr(of_run, "page", lambda *_, **__: 1 / 0)
    write_run_report(folder, folder.read_result() | {"status": "finished"})
    assert not folder.report.exists()


@pytest.mark.parametrize("status", ["running", "interrupted", "finished"])
def test_an_update_that_its_gate_has_not_judged_is_to_be_given_again(status):
    folder = write_run("run", 0, 0.5, status=status)
    folder.write_config(folder.read_config() | {"gate": {"path": "gate.csv"}})
    write_run_report(folder, folder.read_result() | {"updated_with": []})
    shown = words(folder.report.read_text())
    assert "perdure update again" in shown and "perdure resume" not in shown and "ship" not in shown
