"""`perdure check`. Its checks in new processes are among those of the sweeps and the ranks."""

import json

from perdure.selftest import checks
from perdure.selftest.bench import Bench
from perdure.selftest.suite import NAMES
from perdure.training.network_context import NetworkContext
from support import perdure_says


def test_this_machine_passes(capsys):
    names = [name for name in NAMES if name not in ("two jobs", "ddp")]
    report = json.loads(perdure_says(capsys, "check", "--json", "--only", *names))
    statuses = {row["name"]: row["status"] for row in report["checks"]}
    assert list(statuses) == names and set(statuses.values()) <= {"passed", "skipped"}
    assert report["passed"] and report["tokens_per_second"] > 0
    assert report["devices"] != ["cpu"] or "skipped" not in statuses.values()


def test_a_device_that_computes_wrongly_fails_and_the_other_checks_go_on(capsys, monkeypatch):
    on_device, training_loss = Bench.on_device, NetworkContext.training_loss

    def wrongly(bench, *overrides):
        with monkeypatch.context() as patch:
            patch.setattr(NetworkContext, "training_loss", lambda *given: 0.1 * training_loss(*given))
            return on_device(bench, *overrides)

    monkeypatch.setattr(Bench, "on_device", wrongly)
    monkeypatch.setitem(checks.CHECKS, "images", lambda bench: "fine")
    said = perdure_says(capsys, "check", "--only", "training", "images", "fisher", "generation", status=1)
    assert said == "Error: These checks failed: training, fisher, generation.\n"
