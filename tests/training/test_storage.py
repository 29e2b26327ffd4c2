import errno
import math
import random
import resource
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

from perdure import InputError, RunError
from perdure.checkpointing import tensor_tree, weights
from perdure.checkpointing.checkpoints import Checkpoints
from perdure.distributed import memory
from perdure.lora import LoRALayer
from support import assert_close


def test_a_tree_keeps_its_keys_tuples_and_tied_tensors(tmp_path):
    tied = torch.arange(6.0).reshape(2, 3)
    tree = {
        "a": {0: tied, "0": tied.T, (1, 2): torch.tensor(3), "empty": torch.zeros(0, 2)},
        "b": [(1, None), math.inf, "tensor", {}],
        "c": torch.ones(2).bfloat16(),
    }
    (tmp_path / "file").write_bytes(tensor_tree.to_bytes(tree))
    assert_close(tensor_tree.read(tmp_path / "file"), tree)


def test_views_of_one_tensor_are_stored_apart_and_a_whole_tensor_is_not_copied(tmp_path, monkeypatch):
    whole, alone = torch.arange(12.0).reshape(3, 4), torch.ones(5, requires_grad=True)
    tree = [whole[1], whole, whole, whole.flatten(), whole[:2], torch.ones(2, 3).T, torch.tensor(2.0).expand(1), alone]
    given, save = {}, safetensors.torch.save
    monkeypatch.setattr(
        safetensors.torch, "save", lambda tensors, header: given.update(tensors) or save(tensors, header)
    )
    (tmp_path / "file").write_bytes(tensor_tree.to_bytes(tree))
    assert_close(tensor_tree.read(tmp_path / "file"), tree)
    assert given["/7"].data_ptr() == alone.data_ptr()


def test_a_checkpoint_is_written_without_a_copy_in_memory(tmp_path):
    state = {"weights": [torch.ones(10_000_000) for _ in range(3)]}
    memory.forget_peak(torch.device("cpu"))
    before = memory.peak_bytes()
    Checkpoints(tmp_path).save(state)
    assert memory.peak_bytes() - before < tensor_tree.size_in_bytes(state) / 4
    assert_close(Checkpoints(tmp_path).load(), state)


def test_a_checkpoint_that_does_not_fit_on_the_disk_or_was_killed_leaves_nothing_behind(tmp_path):
    checkpoints, limits = Checkpoints(tmp_path / "saved"), resource.getrlimit(resource.RLIMIT_FSIZE)
    left_by_a_kill = tmp_path / "saved/.latest.safetensors.scratch"
    left_by_a_kill.mkdir(parents=True)
    (left_by_a_kill / ".tmp123").write_text("half a file")
    checkpoints.save({"step": 1})
    resource.setrlimit(resource.RLIMIT_FSIZE, (10**7, limits[1]))
    try:
        with pytest.raises(RunError, match=r"latest.safetensors could not be written: .*File too large"):
            checkpoints.save({"step": 2, "weights": torch.ones(10**7)})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list((tmp_path / "saved").iterdir()) == [checkpoints.latest]
    assert checkpoints.load() == {"step": 1}


@pytest.mark.parametrize("code", [errno.EPERM, errno.ENOTSUP, errno.ENOSYS])
def test_a_checkpoint_is_written_on_a_file_system_without_permissions(code, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(code, "no permissions here")

    monkeypatch.setattr(Path, "chmod", refuse)
    Checkpoints(tmp_path).save({"step": 1})
    assert Checkpoints(tmp_path).load() == {"step": 1}


def test_no_damage_goes_unnoticed(tmp_path):
    tree, draw = {"weight": torch.randn(40), "step": 12345}, random.Random(0)
    whole = tensor_tree.to_bytes(tree)
    for _ in range(200):
        at = draw.randrange(len(whole))
        flipped = whole[:at] + bytes([whole[at] ^ 1 << draw.randrange(8)]) + whole[at + 1 :]
        for damaged in (whole[:at], flipped):
            (tmp_path / "file").write_bytes(damaged)
            with pytest.raises(tensor_tree.DamagedFile):
                tensor_tree.read(tmp_path / "file")


def test_a_shape_mismatch_is_named_and_loads_nothing():
    live = {"a": torch.zeros(2), "b": torch.zeros(2)}
    with pytest.raises(InputError, match=r"for b they have shape \[1\], and the model has shape \[2\]"):
        weights.load_weights(live, {"a": torch.ones(2), "b": torch.ones(1)})
    assert not live["a"].any()


def test_moments_carry_over_growth_so_old_entries_step_as_they_would_have():
    def train(grow):
        torch.manual_seed(0)
        layer, x = LoRALayer(nn.Linear(5, 4), rank=2), torch.randn(8, 5)
        optimizer = torch.optim.AdamW([layer.lora_A, layer.lora_B], 0.01)
        for step in range(4):
            if grow and step == 3:
                moments = weights.moments(layer, optimizer)
                layer.grow(2)
                optimizer = torch.optim.AdamW([layer.lora_A, layer.lora_B], 0.01)
                weights.load_moments(layer, optimizer, moments)
            optimizer.zero_grad()
            layer(x).square().sum().backward()
            optimizer.step()
        return layer

    plain, grown = train(False), train(True)
    torch.testing.assert_close(grown.lora_A[:2], plain.lora_A)
    torch.testing.assert_close(grown.lora_B[:, :2], plain.lora_B)
    assert grown.lora_B[:, 2:].abs().min() > 0
