"""Until every importer has the new path."""

from perdure.tasks.kinds.likelihood import *  # noqa: F403
