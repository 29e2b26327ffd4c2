"""Until every importer has the new path."""

from perdure.tasks.kinds.generative import *  # noqa: F403
