import json

import pytest

from perdure import InputError
from perdure.results import report
from perdure.results.comparison import compare
from perdure.results.events import EventLog
from perdure.results.files import to_json
from perdure.results.folder import RunFolder, claim
from perdure.results.record import Record, Scores


def made_up(tasks, last=0.5):
    scores = Scores([None] * 2, [[0.9, None], [last, 0.7]])
    record = Record(0, tasks, ["accuracy"] * 2, True, {}, {}, test=scores, validation=scores)
    record.steps |= {"taken": 9, "skipped": 1}
    return record.result("finished")


def test_task_names_stay_text(tmp_path):
    names = ["<script>alert(1)</script>", "../../up"]
    assert "<script>" not in report.render(made_up(names), names[0])
    folder = RunFolder(tmp_path)
    assert all(folder.adapter(0, name).resolve().parent == folder.adapters for name in [*names, "..", "é" * 500])


def test_json_is_compact_but_unchanged():
    value = {"matrix": [[1e-7, None], [-2, 3.5]], "text": "[\n 1,  2]", "empty": []}
    assert json.loads(to_json(value)) == value
    assert "[-2, 3.5]" in to_json(value)


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / "result.json").write_text('{"format": 99}')
    with pytest.raises(InputError, match=r"format 99.*Upgrade"):
        RunFolder(tmp_path).read_result()


def test_the_log_goes_back_to_a_checkpoint_and_writes_nan_as_null(tmp_path):
    log = EventLog(tmp_path / "log")
    log.write("step", loss=float("nan"), task="é")
    size = log.size()
    log.write("step", loss=1.0)
    log.flush()
    EventLog(tmp_path / "log", size).flush()
    rows = [json.loads(line) for line in (tmp_path / "log").read_text().splitlines()]
    assert rows == [{"event": "start", "format": 1}, {"event": "step", "loss": None, "task": "é"}]


def test_default_folders_never_collide():
    with claim(None, "x") as first, claim(None, "x") as second:
        assert first != second


def test_the_comparison_averages_over_seeds_only():
    runs = [({"method": "a", "seed": str(s)}, made_up(["x", "y"], last)) for s, last in enumerate([0.1, 0.5])]
    lines = compare([*runs, ({"method": "b", "seed": "0"}, made_up(["x", "y"]))]).splitlines()
    assert " ".join(lines[-2].split()) == "a 2 0.500 ± 0.141 0.800 ± 0.000 0.600 ± 0.283 0.500 ± 0.141 10.0%"
    assert " ".join(lines[-1].split()) == "b 1 0.600 0.800 0.400 0.600 10.0%"
