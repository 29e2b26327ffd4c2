"""Until every importer has the new path."""

from perdure.tasks.kinds.prompts import *  # noqa: F403
