"""Merge the adapters of the `separate` runs in RUNS/merging by every rule, and score each merge.

    python results/merging.py RUNS

Each rule's settings are chosen on the validation rows of seed 100. The scores go to RUNS/merges.json.
"""

import contextlib
import io
import json
import sys
import tempfile
from pathlib import Path

import perdure
from perdure import cli
from perdure.analysis import runs

RUNS, TUNING_SEED, TASKS = Path(sys.argv[1]), 100, 5
TRIALS = {
    "average": [{}],
    "average, cut to one adapter's rank": [{"rank": 8}],
    "weighted": [{"weights": [1, 2, 3, 4, 5]}],
    "task_arithmetic": [{"weights": [weight] * TASKS} for weight in (0.1, 0.3, 0.5)],
    "slerp": [{}],
    "ties": [{"density": density} for density in (0.05, 0.2, 0.8)],
    "dare": [{"weights": [weight] * TASKS, "density": 0.5} for weight in (0.1, 0.3, 0.5)],
    "magmax": [{"weights": [weight] * TASKS} for weight in (0.25, 0.5, 1)],
    "fisher": [{}],
    "task_arithmetic, with next to no weight: the heads alone": [{"weights": [1e-9] * TASKS}],
}


def scored(run: Path, rule: str, options: dict) -> dict:
    adapters = sorted((run / "adapters").iterdir())
    with tempfile.TemporaryDirectory() as scratch:
        if rule == "slerp":  # it takes two at a time
            merged = {"folder": adapters[0]}
            for count, adapter in enumerate(adapters[1:], start=2):
                merged = perdure.merge([merged["folder"], adapter], rule, Path(scratch, str(count)), t=1 / count)
        else:
            merged = perdure.merge(adapters, rule, Path(scratch, "merged"), **options)
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            assert cli.main(["evaluate", str(run), "--adapter", merged["folder"], "--json"]) == 0
    scores = json.loads(printed.getvalue())
    return {"test": scores["average"], "validation": scores["validation"]["average"], "error": merged["relative_error"]}


found = [runs.read(folder) for folder in runs.find([RUNS / "merging"])]
separate = {run.seed: run.folder for run in found if run.setting["method"] == "separate"}
rows = []
for method in ("separate", "ewc_pp", "finetune", "frozen"):
    own = sorted((run.seed, run.result) for run in found if run.setting["method"] == method and run.seed != TUNING_SEED)
    rows.append({"name": f"`method={method}`", "test": [result["metrics"]["average"] for _, result in own]})
for name, trials in TRIALS.items():
    rule = name.partition(",")[0]
    tried = [scored(separate[TUNING_SEED], rule, options)["validation"] for options in trials if len(trials) > 1]
    best = trials[tried.index(max(tried))] if tried else trials[0]
    scores = [scored(folder, rule, best) for seed, folder in sorted(separate.items()) if seed != TUNING_SEED]
    rows.append(
        {
            "name": name.replace(rule, f"`{rule}`", 1),
            "test": [score["test"] for score in scores],
            "error": scores[0]["error"] and max(score["error"] for score in scores),
            "trials": list(zip(trials, tried, strict=False)),
        }
    )
    print(rows[-1], flush=True)
(RUNS / "merges.json").write_text(json.dumps(rows))
