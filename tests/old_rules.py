"""Making the runs of an earlier release, which perdure itself refuses to start."""

import pytest

import perdure


def run_by_old_rules(overrides, *arguments, **options):
    """`perdure.run`, with a `rules_version` among the overrides."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("perdure.configuration.settings.refuse_old_rules", lambda settings: None)
        return perdure.run(overrides, *arguments, **options)
