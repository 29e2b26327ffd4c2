"""The mean of eight adapters of rank 16 on one 4096×4096 layer, cut to rank 16: `merging.py perdure|peft FOLDER`."""

import gc
import json
import sys
import time
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

SIDE, RANK, COUNT = 4096, 16, 8
A, B = (f"base_model.model.0.lora_{name}.weight" for name in "AB")
folders, exact = [Path(sys.argv[2], str(number)) for number in range(COUNT)], torch.zeros(SIDE, SIDE)
torch.manual_seed(0)
for folder in folders:
    a, b = torch.randn(RANK, SIDE) / 64, torch.randn(SIDE, RANK) * torch.logspace(-1, -3, RANK)
    exact += 2 * b @ a / COUNT
    folder.mkdir(parents=True)
    save_file({A: a, B: b}, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": 2 * RANK, "target_modules": ["0"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))

if sys.argv[1] == "perdure":
    import perdure
    import perdure.merging.folders

    gc.collect()  # a full collection after the imports takes as long as the merge, and must not fall inside it
    began = time.perf_counter()  # reading and writing the files included, as they are not for PEFT
    out = perdure.merge(folders, "average", Path(sys.argv[2], "merged"), rank=RANK)["folder"]
    seconds = time.perf_counter() - began
    merged = (tensors := load_file(Path(out, "adapter_model.safetensors")))[B] @ tensors[A]
else:
    import peft

    model = peft.PeftModel.from_pretrained(torch.nn.Sequential(torch.nn.Linear(SIDE, SIDE)), folders[0], "a0")
    for number in range(1, COUNT):
        model.load_adapter(folders[number], f"a{number}")
    gc.collect()
    began = time.perf_counter()
    model.add_weighted_adapter([f"a{n}" for n in range(COUNT)], [1 / COUNT] * COUNT, "merged", "svd", svd_rank=RANK)
    seconds = time.perf_counter() - began
    merged = model.base_model.model[0].get_delta_weight("merged").detach()
print(json.dumps({"seconds": seconds, "error": float((merged - exact).double().norm() / exact.double().norm())}))
