"""Until every importer has the new path."""

from perdure.tasks.kinds.base import *  # noqa: F403
from perdure.tasks.kinds.base import TaskKind as Objective  # noqa: F401
