import pytest

from chat_models import conversation, questions, write_task
from perdure.recording.recorder import Recorder


@pytest.fixture(autouse=True)
def no_reports(monkeypatch):
    monkeypatch.setattr(Recorder, "_write_report", lambda *_: None)


@pytest.fixture
def on_chats(chat_model):
    """Overrides for a quick run through two tasks of conversations, which are written to tasks/."""
    for seed, name in enumerate(("one", "two")):
        write_task(f"tasks/{name}", [{"messages": conversation(*pair)} for pair in questions(26, seed)])
    return [
        *("benchmark=files", "benchmark.path=tasks", f"model.name={chat_model('phi3')}", "method=finetune"),
        *("train.steps_per_task=3", "train.batch_size=4", "optimizer.lr=3e-2"),
    ]
