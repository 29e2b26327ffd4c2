import http.client
import json
import os
import random
import re
import signal
import struct
from pathlib import Path

import pytest

import perdure
from made_up import HOSTILE, step_lines, write_run
from perdure import cli
from perdure.analysis.history import History
from perdure.reporting.of_sweep import pareto_front
from perdure.reporting.writing import run_report
from support import GROWING, QUICK, Command, wait_for


class Tab:
    """A page that notes every error and dialog, and every request that is not to `home`, which it refuses."""

    def __init__(self, browser, home):
        self.page, self.faults = browser.new_page(viewport={"width": 1280, "height": 900}), []
        self.page.on("console", lambda message: message.type == "error" and self.faults.append(message.text))
        self.page.on("pageerror", lambda error: self.faults.append(str(error)))
        self.page.on("dialog", lambda dialog: (self.faults.append(dialog.message), dialog.dismiss()))
        self.page.route(
            lambda url: not url.startswith((home, "blob:")), lambda r: (self.faults.append(r.request.url), r.abort())
        )

    def open(self, address):
        self.page.goto(address)
        return self.drawn()

    def drawn(self):
        """For each figure, how many lines, points and heat maps it shows."""
        self.page.wait_for_selector("body[data-drawn]")
        figures = self.page.locator("figure").all()
        return {
            f.get_attribute("data-name"): f.locator(".trace .js-line, .trace .point, .hm image").count()
            for f in figures
        }

    def traces(self, name):
        return self.page.locator(f"figure[data-name='{name}'] .chart").evaluate("chart => chart.data")


@pytest.fixture
def tab(browser, tmp_path):
    opened = Tab(browser, tmp_path.as_uri())
    yield opened
    opened.page.close()
    assert not opened.faults


def address(path):
    return Path(path).absolute().as_uri()


@pytest.mark.browser
def test_a_growing_runs_report_draws_its_record_and_exports_it(tab):
    run = perdure.run([*QUICK, *GROWING, "out=run"])
    drawn = tab.open(address("run/report.html"))
    assert list(drawn) == ["matrix", "scores", "loss", "penalty", "lr", "grad_norm", "skips"]
    assert all(drawn.values())
    assert tab.traces("matrix")[0]["z"] == [run["untrained"], *run["matrix"]]
    assert tab.traces("scores")[0]["y"] == pytest.approx(
        [run["untrained"][0], *(row[0] for row in run["matrix"])], abs=1e-4
    )
    rules = tab.page.locator("figure[data-name=scores] .chart").evaluate("chart => chart.layout.shapes.map(s => s.x0)")
    assert rules == [40, *(event["step"] for event in run["growth"])]
    for form in ("SVG", "PNG"):
        with tab.page.expect_download() as download:
            tab.page.locator("figure[data-name=scores]").get_by_text(form).click()
        download.value.save_as(download.value.suggested_filename)
    assert ">perm2<" in Path("scores.svg").read_text()
    assert struct.unpack(">I", Path("scores.png").read_bytes()[16:20])[0] > 1500


@pytest.mark.browser
def test_a_mixture_of_experts_shows_sparsity_and_activity(tab, on_corpus):
    perdure.run([*on_corpus, *GROWING, "growth.min_steps_left=1", "out=run"])
    drawn = tab.open(address("run/report.html"))
    assert all(drawn[name] for name in ("sparsity", "busiest", "expert_share", "expert_weight"))
    assert [trace["name"] for trace in tab.traces("sparsity")] == ["block 1", "block 2", "block 3"]


@pytest.mark.browser
def test_a_sweeps_report_and_hostile_names(tab):
    for strength in (1, 10, 100):
        for seed in range(3):
            place = f"runs/{HOSTILE[2]} #{strength}-{seed}"
            folder = write_run(place, seed, strength**0.1 / 2 + seed / 50, f"method.strength={strength}", tasks=HOSTILE)
    folder.events.write_text("".join(step_lines(range(1, 9), HOSTILE[0])))
    folder.report.write_text(run_report(folder, folder.read_result()))
    assert cli.main(["compare", "runs", "--html", "sweep.html"]) == 0
    drawn = tab.open(address("sweep.html"))
    assert list(drawn) == ["ranking", "trade-off", "over-tasks", "against-method.strength", "matrix"]
    assert all(drawn.values())
    assert tab.traces("against-method.strength")[0]["y"] == pytest.approx([s**0.1 / 2 + 0.02 for s in (1, 10, 100)])

    tab.page.get_by_text("Each run's report").click()
    with tab.page.expect_navigation():
        tab.page.get_by_text("seed 2").first.click()
    assert tab.drawn()["loss"]
    assert tab.page.locator("figure[data-name=matrix] .xtick text").all_text_contents() == [
        HOSTILE[0][:19] + "…",
        *HOSTILE[1:],
    ]
    assert not tab.page.locator("main img, main script").count()


@pytest.fixture
def watching():
    Path("runs").mkdir()
    command = Command("watch", "runs", "--port", "0")
    wait_for(lambda: "http" in command.out)
    yield re.search(r"http://127\.0\.0\.1:\d+", command.out)[0]
    os.kill(command.process.pid, signal.SIGINT)
    command.expect(128 + signal.SIGINT)


@pytest.mark.browser
def test_the_live_view_picks_up_new_runs_and_new_steps(browser, watching):
    tab = Tab(browser, watching)
    assert tab.open(watching) == {}
    folder = write_run("runs/first", 0, 0.5, status="running")
    folder.events.write_text("".join(step_lines(range(1, 11))))
    with tab.page.expect_navigation():
        tab.page.get_by_role("link", name="step 10").click()
    assert tab.drawn()["loss"]
    with folder.events.open("a") as log:
        log.write("".join(step_lines(range(11, 31))) + '{"event": "st')
    tab.page.get_by_text("Running at step 30").wait_for()
    wait_for(lambda: tab.traces("loss")[0]["x"] == list(range(1, 31)))
    assert not tab.faults
    tab.page.close()


def test_the_server_answers_only_to_localhost_and_only_with_runs(watching):
    write_run("outside", 0, 0.5)
    write_run("runs/inside", 0, 0.5)

    def status(path, host="localhost"):
        connection = http.client.HTTPConnection(watching.removeprefix("http://"))
        connection.request("GET", path, headers={"Host": host})
        return connection.getresponse().status

    assert [status(p) for p in ("/content?run=inside", "/?run=../outside", "/inside/config.yaml")] == [200, 404, 404]
    assert status("/", "example.invalid") == 403


def test_a_long_run_makes_a_report_of_bounded_size_that_keeps_the_spike():
    folder = write_run("run", 0, 0.5)
    with folder.events.open("w") as log:
        log.writelines(step_lines(range(1, 100_001), loss=lambda step: 77 if step == 54_321 else 1 / step))
    html = run_report(folder, folder.read_result())
    assert len(html.encode()) < 3e6
    parts = json.loads(re.search(r'id="content">(.*?)</script>', html)[1])["parts"]
    band, line = next(part["data"] for part in parts if part.get("name") == "loss")
    assert (max(band["y"]), line["x"][-1], len(line["x"]) <= 1000) == (77, 100_000, True)


def test_a_history_starts_again_when_resuming_has_cut_the_log():
    log = Path("events.jsonl")
    log.write_text("".join(step_lines(range(1, 21))))
    history = History(log).update()
    log.write_text("".join(step_lines(range(1, 13))))
    assert history.update().training["loss"].points()["step"] == list(range(1, 13))


def test_the_pareto_front_is_the_points_that_no_other_beats():
    draw = random.Random(0)
    for _ in range(50):
        points = [(draw.randrange(6), draw.randrange(6)) for _ in range(12)]
        unbeaten = [
            i for i, p in enumerate(points) if not any(q != p and q[0] <= p[0] and q[1] <= p[1] for q in points)
        ]
        assert sorted(pareto_front(points)) == unbeaten
