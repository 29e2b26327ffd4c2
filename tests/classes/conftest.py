import numpy as np
import pytest
from PIL import Image

from perdure.recording.recorder import Recorder


@pytest.fixture(scope="session")
def pictures(tmp_path_factory):
    """Ten classes of noisy 8×8 patterns. A class with a higher number has more rows."""
    folder, draw = tmp_path_factory.mktemp("classes"), np.random.default_rng(0)
    for number, pattern in enumerate(draw.uniform(80, 170, (10, 8, 8, 3))):
        for split, rows in (("train", 8 + number), ("validation", 2), ("test", 3 + number)):
            (place := folder / split / f"c{number}").mkdir(parents=True)
            for row in range(rows):
                pixels = (pattern + draw.normal(0, 45, pattern.shape)).clip(0, 255).astype(np.uint8)
                Image.fromarray(pixels).save(place / f"{row}.png")
    return folder


@pytest.fixture
def on_pictures(pictures, tiny):
    """Overrides for a quick class-incremental run of a tiny ViT."""
    data = ["benchmark=files", f"benchmark.path={pictures}", "benchmark.scenario=class", "benchmark.n_tasks=2"]
    return [*data, f"model.name={tiny('vit')}", "train.steps_per_task=4", "train.batch_size=8", "optimizer.lr=1e-2"]


@pytest.fixture
def no_report(monkeypatch):
    monkeypatch.setattr(Recorder, "_write_report", lambda *_: None)
