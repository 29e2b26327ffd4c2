"""Here, and not in the package's metadata, so that a source tree that is not installed has it too."""

VERSION = "0.2.0"
