"""`method=finetune`: each task's loss and nothing else. The lower bound."""

from dataclasses import dataclass

from perdure.methods.base import Method


@dataclass(eq=False)
class FineTune(Method):
    pass
