import json

import pytest

from perdure import InputError
from perdure.storage.events import EventLog
from perdure.storage.files import to_json
from perdure.storage.folder import RunFolder, claim


def test_a_task_name_cannot_leave_the_folder(tmp_path):
    folder = RunFolder(tmp_path)
    names = ["<script>alert(1)</script>", "../../up", "..", "é" * 500]
    assert all(folder.adapter(0, name).resolve().parent == folder.adapters for name in names)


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
