"""What was forgotten, task by task."""

from collections.abc import Sequence

from perdure.analysis.curves import Matrix, forgetting_by_task
from perdure.reporting import text
from perdure.reporting.cells import ReportTable
from perdure.reporting.pages import markup

_ROWS_IN_VIEW = 12


def table(matrix: Matrix, tasks: Sequence[str], higher_is_better: bool, whose: str = "") -> str:
    """The HTML table of how much each task was forgotten. It is empty until a second task has been scored."""
    rows = [["task", "fell most during", "peak", "final", "drop", "largest fall"]]
    for one in forgetting_by_task(matrix, higher_is_better):
        during, fall = one.largest_fall or (None, None)
        names = (f"{task + 1} {tasks[task]}" if task is not None else "-" for task in (one.task, during))
        rows.append([*names, *map(text.number, (one.peak, one.final, one.drop, fall))])
    if len(rows) == 1:
        return ""
    caption = (
        f"Forgetting by task{whose}, on test data, the worst first. The peak is its best score before the last task."
    )
    return markup.long_table(ReportTable(caption, rows, 2), _ROWS_IN_VIEW, "The other tasks")
