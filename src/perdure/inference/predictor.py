"""What a loaded model and an online learner have in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterable

from perdure.tasks.kinds.base import Predicted, Prediction


class Predictor(ABC):
    def predict(
        self,
        rows: Iterable[object],
        task: str | None = None,
        *,
        max_new_tokens: int | None = None,
        temperature: float = 0.0,
    ) -> list[Predicted]:
        """A prediction for each row.

        Args:
            rows: Each a text, an image or its path, a list of numbers, or a dict of columns.
            task: Whose head and prompt to use. It need not be named if they are the same for all.
            max_new_tokens: For a model that answers in words. By default, as many as the task's longest response.
            temperature: For such a model, at which to sample. With 0 it is greedy.
        """
        return [
            row["prediction"]
            for row in self.predictions(rows, task, max_new_tokens=max_new_tokens, temperature=temperature)
        ]

    @abstractmethod
    def predictions(
        self,
        rows: Iterable[object],
        task: str | None = None,
        *,
        max_new_tokens: int | None = None,
        temperature: float = 0.0,
    ) -> Iterable[Prediction]: ...
