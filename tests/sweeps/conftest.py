import pytest

from perdure.sweeps import forkserver


@pytest.fixture
def checks_in_this_process(monkeypatch):
    """With hydra/launcher=basic, a sweep then starts no process, and so imports nothing again."""
    monkeypatch.setattr(forkserver, "warm_up", lambda targets: None)
    monkeypatch.setattr(forkserver, "call", lambda function, *arguments: function(*arguments))
