import shutil
from functools import cache

import pytest
import safetensors.torch
import torch
import transformers as hf


@pytest.fixture(scope="session")
def stored_in(tiny, tmp_path_factory):
    """The folder of a tiny model, with its weights saved in another dtype."""

    @cache
    def convert(name, dtype=torch.bfloat16):
        folder = shutil.copytree(tiny(name), tmp_path_factory.mktemp(name), dirs_exist_ok=True)
        tensors = safetensors.torch.load_file(tiny(name) / "model.safetensors")
        converted = {key: t.to(dtype) if t.is_floating_point() else t for key, t in tensors.items()}
        safetensors.torch.save_file(converted, folder / "model.safetensors", {"format": "pt"})
        hf.AutoConfig.from_pretrained(folder, dtype=dtype).save_pretrained(folder)
        return folder

    return convert


@pytest.fixture
def briefly(text_tasks):
    """Overrides for a few steps of a model on the two text tasks."""
    short = ["train.steps_per_task=4", "train.batch_size=4", "benchmark.max_train_rows=16", "benchmark.max_test_rows=6"]
    return lambda model: ["benchmark=files", f"benchmark.path={text_tasks}", f"model.name={model}", *short]
