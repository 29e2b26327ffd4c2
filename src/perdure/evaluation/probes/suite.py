"""A run's probes, encoded for its model, and their scores."""

from collections.abc import Callable, Sequence
from typing import Any

from perdure.evaluation.probes.harness import Harness
from perdure.evaluation.probes.reading import ProbeData
from perdure.evaluation.probes.settings import ProbeSettings
from perdure.evaluation.scoring import Scorer
from perdure.models.network import Network
from perdure.system.errors import InputError
from perdure.system.warning_log import warn
from perdure.tasks.kinds.base import Answer
from perdure.tasks.kinds.plain_text import LanguageModelling
from perdure.tasks.sequence import Task, TaskView

SaveAnswers = Callable[[Task, dict[int, Answer]], None]  # is given a probe and its answers


class ProbeSuite:
    def __init__(self, settings: ProbeSettings, data: Sequence[ProbeData], network: Network) -> None:
        self._data, self._tasks = data, [encoded_probe(probe, network) for probe in data]
        self._harness = Harness(settings) if settings.lm_eval else None
        if twice := {probe.name for probe in data} & set(self._harness.description["names"] if self._harness else ()):
            raise InputError(f"probes.path and probes.lm_eval both have a probe '{min(twice)}'. Rename the folder.")

    def description(self) -> dict[str, list[Any]]:
        """As `result.json` has it, without the scores."""
        own: dict[str, list[Any]] = {
            "names": [probe.name for probe in self._data],
            "metrics": [probe.kind.metric for probe in self._data],
            "higher_is_better": [probe.kind.higher_is_better for probe in self._data],
            "rows": [len(probe.rows) for probe in self._data],
            "fingerprints": [probe.fingerprint for probe in self._data],
        }
        return {key: values + (self._harness.description[key] if self._harness else []) for key, values in own.items()}

    def scores(self, scorer: Scorer, announce: Callable[[str], None], save: SaveAnswers | None) -> list[float]:
        """Every rank must ask. `announce` is told of each probe before it is scored."""
        found = []
        for task in self._tasks:
            announce(task.name)
            if save is None:
                found.append(scorer.score(TaskView(task), "test"))
            else:
                score, answers = scorer.score_with_answers(TaskView(task), "test")
                save(task, answers)
                found.append(score)
        return found + (self._harness.scores(scorer, announce) if self._harness else [])


def encoded_probe(probe: ProbeData, network: Network) -> Task:
    if network.text.encoder_decoder and type(probe.kind) is LanguageModelling:
        raise InputError(f"Probe '{probe.name}' is plain text, which only a causal model can score. Leave it out.")
    encoded = probe.kind.encode(probe.rows, network)
    if truncated := encoded.truncated_rows():
        warn(f"Probe '{probe.name}': {truncated} of {len(probe.rows)} rows are truncated to fit the model.")
    return Task(probe.name, [], probe.kind, {"test": encoded}, test_rows=probe.rows)
