"""Real offline W&B runs, read back from their files. The only server is a stand-in on this machine."""

import json
import socket
import struct
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from wandb.proto.wandb_internal_pb2 import Record

import perdure
from made_up import HOSTILE, step_lines, write_run
from perdure import cli
from perdure.tracking.config import WeightsAndBiases
from perdure.tracking.receipt import Receipt
from support import GROWING, QUICK, Command, events, interrupt, result
from wandb_stand_in import StandIn

_BLOCK, _HEADER = 32768, 7


def records(file):
    """The file is a LevelDB log: blocks of chunks, of which a record takes one or several."""
    content, at, pieces = file.read_bytes(), _HEADER, b""
    while at + _HEADER <= len(content):
        _, length, kind = struct.unpack_from("<IHB", content, at)
        pieces += content[at + _HEADER : at + _HEADER + length]
        at += _HEADER + length
        at += -at % _BLOCK if -at % _BLOCK < _HEADER else 0
        if kind in (1, 4):
            yield Record.FromString(pieces)
            pieces = b""


class Stored:
    def __init__(self, folder):
        (self.file,) = Path(folder).glob("wandb/offline-run-*/*.wandb")
        self.of = {}
        for record in records(self.file):
            kind = record.WhichOneof("record_type")
            self.of.setdefault(kind, []).append(getattr(record, kind))
        self.run = self.of["run"][0]
        self.config = self.values(self.run.config.update)
        self.summary = self.values(item for record in self.of["summary"] for item in record.update)
        self.rows = [self.values(record.item) for record in self.of["history"]]

    @staticmethod
    def values(items):
        return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}

    def curve(self, key):
        return [(row["step"], row[key]) for row in self.rows if key in row]

    def table(self, name):
        (file,) = self.file.parent.glob(f"files/media/table/{name}_*")
        table = json.loads(file.read_text())
        return [dict(zip(table["columns"], row, strict=True)) for row in table["data"]]


def test_a_sweep_makes_a_run_for_each_job_and_a_summary():
    command = Command("run", "-m", *QUICK, "tracker=wandb", "method.strength=1,10,100", "out=sweep").expect(0)
    assert "perdure sync" in command.err
    jobs = sorted(Path("sweep").glob("0*"))
    stored = [Stored(job) for job in jobs]
    assert len({run.run.run_id for run in stored}) == 3
    assert [run.config["method_strength"] for run in stored] == [1, 10, 100]
    for job, run, strength in zip(jobs, stored, (1, 10, 100), strict=True):
        assert (run.run.run_group, run.run.job_type, run.config["method"]) == (
            "sweep",
            f"method.strength={strength}",
            "ewc_pp",
        )
        assert {name: run.summary[name] for name in result(job)["metrics"]} == result(job)["metrics"]
        assert run.summary["validation/average"] == result(job)["validation"]["metrics"]["average"]
        assert [cell["test"] for cell in run.table("matrix")] == [
            score for row in result(job)["matrix"] for score in row
        ]
        assert list(run.file.parent.glob("files/media/plotly/matrix_chart*"))
        assert not any(artifact.type == "model" for artifact in run.of.get("artifact", []))
    summary = Stored("sweep")
    assert (summary.run.run_group, summary.run.job_type) == ("sweep", "summary")
    averages = {row["method.strength"]: row["average_mean"] for row in summary.table("comparison")}
    assert averages == {s: result(job)["metrics"]["average"] for s, job in zip((1, 10, 100), jobs, strict=True)}
    assert Path("sweep/report.html").exists()


def test_the_axis_runs_on_across_tasks_growth_and_resuming():
    interrupt([*QUICK, *GROWING, "tracker=wandb", "tracker.artifact=true", "out=run"], step=56)
    first = Stored("run")
    assert (first.summary["status"], first.of["exit"][0].exit_code) == ("interrupted", 1)
    run = perdure.resume("run")
    whole = Stored("run")
    assert whole.run.run_id == first.run.run_id
    assert whole.curve("train/loss") == [(event["step"], event["loss"]) for event in events("run", "step")]
    assert whole.curve("test_scores/task01_perm1") == [(40, run["matrix"][0][0]), (80, run["matrix"][1][0])]
    assert [step for step, _ in whole.curve("growth/output_change")] == [10, 20, 50, 60]
    assert ("*", "step") in [(metric.glob_name, metric.step_metric) for metric in whole.of["metric"]]
    (adapter,) = (artifact for artifact in whole.of["artifact"] if artifact.type == "model")
    assert "adapter_model.safetensors" in [entry.path for entry in adapter.manifest.contents]


def test_two_ranks_make_one_run_and_without_a_login_it_is_offline(monkeypatch):
    monkeypatch.delenv("WANDB_API_KEY", raising=False)
    with socket.create_server(("127.0.0.1", 0)) as own:
        nobody = {"WANDB_MODE": "online", "NETRC": str(Path("none").absolute())}
        nobody["WANDB_BASE_URL"] = f"http://127.0.0.1:{own.getsockname()[1]}"
        ranks = ["trainer.accelerator=cpu", "trainer.devices=2"]
        command = Command("run", *QUICK, *ranks, "tracker=wandb", "out=run", environment=nobody).expect(0)
    assert command.err.count("nobody is logged in. To send this later: wandb login; perdure sync") == 1
    assert len(Stored("run").curve("train/loss")) == 40


def test_a_server_that_refuses_leaves_an_offline_run(monkeypatch, capfd):
    class Refusing(BaseHTTPRequestHandler):
        def do_POST(self):
            self.send_error(401)

    write_run("run", 0, 0.5)
    with ThreadingHTTPServer(("127.0.0.1", 0), Refusing) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("WANDB_MODE", "online")
        monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
        monkeypatch.setenv("NETRC", str(Path("netrc").absolute()))
        status = cli.main(["sync", "run"])
        server.shutdown()
    assert (status, Stored("run").summary["average"]) == (0, 0.5)
    assert "the server could not be used" in capfd.readouterr().err


@pytest.mark.parametrize("fault", ["raise RuntimeError('on cue')", "import time; time.sleep(600)"])
def test_a_broken_wandb_never_stops_training(fault, monkeypatch):
    Path("broken").mkdir()
    Path("broken/wandb.py").write_text(fault)
    monkeypatch.setenv("PYTHONPATH", str(Path("broken").absolute()))
    command = Command("run", *QUICK, "tracker=wandb", "tracker.wait_seconds=2", "out=run").expect(0)
    assert result("run")["status"] == "finished"
    assert "Send it with `perdure sync`" in command.err


def test_sync_sends_each_finished_run_once(capfd):
    write_run("runs/a", 0, 0.5, tasks=[*HOSTILE, "../../up"])
    write_run("runs/failed", 1, 0.5, status="failed")
    assert cli.main(["sync", "runs", "--project", "mine"]) == 0
    first = Stored("runs/a")
    write_run("runs/b", 2, 0.25)
    assert cli.main(["sync", "runs"]) == 0
    said = capfd.readouterr().err
    assert "1 saved offline, 1 done before" in said
    assert "as it is failed" in said
    assert (Stored("runs/a").file, first.run.project, Stored("runs/b").summary["average"]) == (first.file, "mine", 0.25)
    assert not Path("runs/failed/wandb").exists()
    assert [path.name for path in Path().iterdir()] == ["runs"]


def test_probes_are_curves_a_table_and_part_of_the_summaries():
    folder = write_run("sweep/run", 0, 0.5)
    probes = {"names": ["wiki"], "metrics": ["loss"], "higher_is_better": [False], "rows": [80], "fingerprints": ["w"]}
    probes |= {"untrained": [3.0], "matrix": [[3.25], [3.5]]}
    stored = folder.read_result()
    folder.write_result(stored | {"probes": probes, "metrics": stored["metrics"] | {"probe_change": -0.5}})
    curve = [(0, 3.0), (5, 3.25), (10, 3.5)]
    lines = (
        {"event": "probes", "task": task, "step": step, "names": ["wiki"], "scores": [score]}
        for task, (step, score) in zip(("", "a", "b"), curve, strict=True)
    )
    folder.events.write_text("".join(json.dumps(line) + "\n" for line in lines))
    Path("sweep/sweep.json").write_text(json.dumps({"format": 1, "jobs": [{"folder": "run", "swept": {}}]}))
    assert cli.main(["sync", "sweep"]) == 0
    run = Stored("sweep/run")
    assert run.curve("probes/wiki") == curve
    assert [run.summary[name] for name in ("probes/wiki", "probe_changes/wiki", "probe_change")] == [3.5, -0.5, -0.5]
    assert [(row["after"], row["score"]) for row in run.table("probe_table")] == [("", 3.0), ("a", 3.25), ("b", 3.5)]
    (setting,) = Stored("sweep").table("comparison")
    assert (setting["probe_change_mean"], setting["probes/wiki/loss/final_mean"]) == (-0.5, 3.5)


@pytest.fixture
def server(monkeypatch):
    """Logged in, and with W&B's mode left to its own settings."""
    with StandIn() as stand_in:
        threading.Thread(target=stand_in.serve_forever, daemon=True).start()
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{stand_in.server_port}")
        monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
        monkeypatch.setenv("NETRC", str(Path("netrc").absolute()))
        monkeypatch.delenv("WANDB_MODE")
        yield stand_in
        stand_in.shutdown()


@pytest.mark.parametrize("command", ["offline", "disabled"])
def test_wandbs_own_commands_keep_everything_from_the_server(command, server):
    subprocess.run([sys.executable, "-m", "wandb", command], check=True, capture_output=True)
    write_run("run", 0, 0.5)
    assert cli.main(["sync", "run"]) == 0
    assert (server.requests, Path("run/wandb").exists()) == (0, command == "offline")


def test_rows_that_the_server_lost_are_sent_again_and_no_others(server, capfd):
    write_run("run", 0, 0.5).events.write_text("".join(step_lines(range(1, 31))))
    server.room = 12
    assert cli.main(["sync", "run"]) == 1
    assert "only 12 of its 31 rows" in capfd.readouterr().err
    server.room = float("inf")
    assert cli.main(["sync", "run"]) == 0
    assert [row.get("step") for row in server.rows] == [*range(1, 31), 30]  # the last is the matrix
    requests = server.requests
    assert cli.main(["sync", "run"]) == 0 and server.requests == requests


def test_a_receipt_of_format_1_is_not_believed_about_the_server():
    stored = {"format": 1, "id": "a", "project": "p", "entity": "e", "events": 30, "offline": None, "sent": "finished"}
    Path("wandb.json").write_text(json.dumps(stored))
    assert Receipt.read(Path()) == Receipt("a", "p", "e")


def test_nothing_that_is_sent_names_the_author(tmp_path):
    place = tmp_path / "telltale"
    folder = write_run(place / "run", 0, 0.5, f"adapter.init={place}/start", tasks=(f"{place}/a", "b"))
    folder.write_result(folder.read_result() | {"warnings": [f"{place}/a/train.csv has a flaw."]})
    folder.events.write_text("".join(step_lines([1], f"{place}/a")))
    folder.adapter(1, "b").mkdir(parents=True)
    (folder.adapter(1, "b") / "adapter_config.json").write_text(json.dumps({"base": f"{place}/bert"}))
    assert WeightsAndBiases(artifact=True).send([folder.path])
    stored = Stored(folder.path)
    assert (stored.config["adapter_init"], stored.summary["warnings"]) == ("start", "a/train.csv has a flaw.")
    assert stored.run.host == "anonymous" and "environment" not in stored.of
    sent = [file.read_bytes() for file in stored.file.parent.glob("files/**/*") if file.is_file()]
    for artifact in stored.of.pop("artifact"):  # `local_path` is where the upload finds each file
        sent += [Path(entry.local_path).read_bytes() for entry in artifact.manifest.contents if entry.local_path]
    sent.append(str(stored.of).encode())
    assert any(b'"base": "bert"' in content for content in sent)
    assert not any(b"telltale" in content or sys.prefix.encode() in content for content in sent)
