"""What `perdure plan` prints."""

from collections.abc import Mapping, Sequence
from typing import Any

from perdure.reporting.text import printable, size, table


def describe_plan(plan: Mapping[str, Any]) -> str:
    blocks = [_jobs(plan)] if len(plan["by_job"]) > 1 or plan["jobs"] > 1 else []
    return "\n\n".join([*blocks, _tasks(plan["tasks"]), _parameters(plan), _memory(plan), _example(plan["example"])])


def _tasks(tasks: Sequence[Mapping[str, Any]]) -> str:
    rows = [
        {
            "task": printable(task["name"]),
            **{split: f"{count:,}" for split, count in task["rows"].items()},
            "steps": _count(task["steps"]),
            "epochs": "open" if task["epochs"] is None else f"{task['epochs']:g}",
            "lr": f"{task['lr']:g}",
            "metric": printable(task["metric"]),
            **({"max_length": f"{task['max_length']:,}"} if task["max_length"] else {}),
        }
        for task in tasks
    ]
    return table([list(rows[0]), *(list(row.values()) for row in rows)])


def _parameters(plan: Mapping[str, Any]) -> str:
    counts = f"Parameters: {plan['parameters']['total']:,}, of which {plan['parameters']['trainable']:,} train."
    targets = ", ".join(map(printable, plan["lora_targets"]))
    return f"{counts}\nLoRA adapts the layers named {targets}." if targets else counts


def _count(steps: int | None) -> str:
    return "open" if steps is None else f"{steps:,}"


def _jobs(plan: Mapping[str, Any]) -> str:
    rows = [
        [
            job["job"],
            _count(job["steps"]),
            f"{job['parameters']['trainable']:,}",
            size(max(job["memory_bytes"].values())),
        ]
        for job in plan["by_job"]
    ]
    listed = table([["job", "steps", "trained", "memory"], *rows])
    return f"{plan['jobs']:,} jobs.\n\n{listed}\n\nThe one that needs most memory is {plan['job']}:"


def _memory(plan: Mapping[str, Any]) -> str:
    needed, ranks, on_gpu = plan["memory_bytes"], plan["ranks"], plan["device"] == "gpu"
    place = "each GPU" if on_gpu else "the CPU" + (", for each rank" if ranks > 1 else "")
    lines = [f"Estimated peak memory on {place}: {size(needed['device'] or needed['host'])}"]
    lines.append(table([[f"  {name}", size(count)] for name, count in plan["memory_parts"].items()]))
    if ranks > 1:
        lines.append(f"Main memory: {size(needed['host'])} a rank, {size(ranks * needed['host'])} for all {ranks}.")
    elif on_gpu:
        lines.append(f"Main memory: {size(needed['host'])}.")
    return "\n".join(lines)


def _example(example: Mapping[str, Any]) -> str:
    title = f"The first training row of '{printable(example['task'])}'"
    if "text" in example:
        marks = " The tokens in ⟦ ⟧ are trained." if any(example["trained"]) else ""
        shown = "\n".join(map(printable, example["text"].split("\n")))
        lines = [f"{title} is {len(example['input_ids']):,} tokens.{marks}", shown]
    else:
        shapes = (f"{name} of shape {shape}" for name, shape in example["shapes"].items())
        lines = [f"{title} is {' and '.join(shapes)}."]
    if "target" in example:
        lines.append(f"Its target: {printable(str(example['target']))[:200]}")
    return "\n".join(lines)
