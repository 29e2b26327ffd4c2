"""The content of `result.json`."""

from dataclasses import asdict, dataclass, field
from typing import Any

from perdure.results.metrics import Score, metric_name, summarise

FORMAT = 1


@dataclass
class Scores:
    """The scores of all tasks on one split: before any training, and after each task."""

    untrained: list[Score] = field(default_factory=list)
    matrix: list[list[Score]] = field(default_factory=list)


@dataclass
class Record:
    seed: int
    tasks: list[str]
    task_metrics: list[str]
    higher_is_better: bool
    rows: dict[str, dict[str, int]]
    environment: dict[str, Any]
    truncated: dict[str, int] = field(default_factory=dict)
    test: Scores = field(default_factory=Scores)
    validation: Scores = field(default_factory=Scores)
    parameters: dict[str, float] = field(default_factory=dict)
    steps: dict[str, int] = field(default_factory=lambda: {"taken": 0, "skipped": 0, "clipped": 0})
    growth: list[dict[str, Any]] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=lambda: {"total": 0.0, "train": 0.0, "evaluate": 0.0})

    @property
    def step(self) -> int:
        """Steps spent so far over all tasks, whether taken, skipped or rolled back."""
        return self.steps["taken"] + self.steps["skipped"]

    def result(self, status: str, error: str | None = None) -> dict[str, Any]:
        """The published form. Until the last task is scored, `matrix` is short and most metrics are null."""
        return {
            "format": FORMAT,
            "status": status,
            **({"error": error} if error else {}),
            "seed": self.seed,
            "tasks": self.tasks,
            "metric": metric_name(self.task_metrics),
            "higher_is_better": self.higher_is_better,
            "task_metrics": self.task_metrics,
            **self._summary(self.test),
            "validation": self._summary(self.validation),
            "rows": self.rows,
            "truncated": self.truncated,
            "parameters": self.parameters,
            "steps": self.steps,
            "growth": self.growth,
            "seconds": {name: round(value, 3) for name, value in self.seconds.items()},
            "environment": self.environment,
        }

    def _summary(self, scores: Scores) -> dict[str, Any]:
        untrained = scores.untrained or [None] * len(self.tasks)
        metrics = summarise(scores.matrix, untrained, self.higher_is_better)
        return {"untrained": untrained, "matrix": scores.matrix, "metrics": metrics}

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> "Record":
        scores: dict[str, Any] = {split: Scores(**state[split]) for split in ("test", "validation")}
        return cls(**(state | scores))
