"""transformers' Trainer with PEFT, and the judge of every side's adapter.

trainer_lora.py start MODEL TASK_FOLDER DEVICE ADAPTER…
trainer_lora.py train|grouped MODEL TASK_FOLDER DEVICE ADAPTER SEED [compile]
trainer_lora.py judge MODEL TASK_FOLDER DEVICE ADAPTER…

`start` saves the first weights of seeds 0, 1 and so on.
`train` takes the rows in the order in TASK_FOLDER/../../SEED.json.
"""

import json
import resource
import sys
import time
from pathlib import Path

import peft
import torch
import transformers as hf

job, name, task, device, *rest = sys.argv[1:]
tokenizer = hf.AutoTokenizer.from_pretrained(name)
tokenizer.pad_token = tokenizer.eos_token
base = hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


def examples(split: str) -> list[dict]:
    found = []
    for row in map(json.loads, Path(task, f"{split}.jsonl").read_text().splitlines()):
        prompt = tokenizer(f"{row['text']}\nAnswer:")["input_ids"]
        answer = [*tokenizer(f" {row['label']}")["input_ids"], tokenizer.eos_token_id]
        found.append({"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer})
    return found


@torch.no_grad()
def mean_loss(model: torch.nn.Module) -> float:
    rows = [{key: torch.tensor([value], device=device) for key, value in row.items()} for row in examples("test")]
    return sum(float(model(**row).loss) for row in rows) / len(rows)


def with_new_adapter(seed: int) -> peft.PeftModel:
    hf.set_seed(seed)
    lora = peft.LoraConfig(r=8, lora_alpha=16, target_modules=["q_proj", "k_proj", "v_proj"], task_type="CAUSAL_LM")
    return peft.get_peft_model(base, lora)


if job == "start":
    for number, adapter in enumerate(rest):
        started = with_new_adapter(number)
        started.save_pretrained(adapter)
        base = started.unload()
    print(json.dumps({"adapters": len(rest)}))
    sys.exit()

if job == "judge":
    losses = []
    for adapter in rest:
        judged = peft.PeftModel.from_pretrained(base, adapter).to(device).eval()
        losses.append(mean_loss(judged))
        base = judged.unload()
    print(json.dumps({"losses": losses}))
    sys.exit()

adapter, seed, *compiled = rest
model, rows = with_new_adapter(int(seed)), examples("train")
if job == "train":
    rows = [rows[row] for row in json.loads(Path(task, f"../../{seed}.json").read_text())]
arguments = hf.TrainingArguments(
    adapter,
    per_device_train_batch_size=8,
    num_train_epochs=1,
    seed=int(seed),
    learning_rate=3e-3,
    use_cpu=device == "cpu",
    bf16=device == "cuda",
    torch_compile=bool(compiled),
    train_sampling_strategy="group_by_length" if job == "grouped" else "sequential",
    save_strategy="no",
    report_to=[],
    disable_tqdm=True,
)
trainer = hf.Trainer(model, arguments, hf.DataCollatorForSeq2Seq(tokenizer), rows)
began = time.perf_counter()
trainer.train()
seconds = time.perf_counter() - began
model.save_pretrained(adapter)
resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
found = {"seconds": seconds, "memory": torch.cuda.max_memory_allocated() if device == "cuda" else resident}
print(json.dumps(found | {"tokens": sum(len(row["input_ids"]) for row in rows), "weights": base.num_parameters()}))
