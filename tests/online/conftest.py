import random

import pytest
from sklearn.datasets import load_digits

import perdure
from perdure.system.seeding import numpy_stream
from support import QUICK


@pytest.fixture(scope="package")
def run(tmp_path_factory):
    """One task of digits, learned well."""
    settings = ["benchmark.n_tasks=1", "growth=none", "model.hidden=[48]", "model.pretrain_steps=150"]
    settings += ["train.steps_per_task=150", "optimizer.lr=1e-2", "adapter.rank=16", "adapter.alpha=16"]
    return perdure.run([*QUICK, *settings, f"out={tmp_path_factory.mktemp('run')}"])["folder"]


@pytest.fixture(scope="package")
def rows():
    """Gives training digits as feedback."""
    images, digits = load_digits(return_X_y=True)
    training = numpy_stream(0, "digits").permutation(len(digits))[:1300].tolist()

    def draw(count, **fields):
        chosen = random.Random(0).choices(training, k=count)
        return [{"x": (images[i] / 16).tolist(), "label": int(digits[i]), "quality": 1.0} | fields for i in chosen]

    return draw
