"""The version of the rules by which files become rows, and rows become tokens.

A run keeps the version that it began with, in `benchmark.rules_version` and `model.rules_version`. So a correction
to the rules cannot change its data when it is resumed or scored again. docs/run-folder.md lists the differences.
"""

RULES_VERSION = 3
