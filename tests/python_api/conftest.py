import pytest

from perdure.recording.recorder import Recorder


@pytest.fixture(autouse=True)
def without_reports(monkeypatch):
    """Drawing one takes as long as these runs train."""
    monkeypatch.setattr(Recorder, "_write_report", lambda *_: None)
