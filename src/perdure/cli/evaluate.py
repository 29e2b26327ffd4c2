"""`perdure evaluate`"""

from perdure._api import open_run
from perdure.cli import _arguments
from perdure.storage.files import absolute, to_json


def main(arguments: list[str]) -> None:
    parser = _arguments.of_model("evaluate", "Score every task and probe with the run's model or another adapter.")
    parser.add_argument("--adapter", metavar="DIR", type=absolute, help="a PEFT adapter to use instead")
    parser.add_argument("--json", action="store_true", help="print JSON and nothing else")
    flags = parser.parse_intermixed_args(arguments)
    folder, config = open_run(flags.run, flags.changes, flags.trust)

    from perdure.inference import loading
    from perdure.inference.evaluation import evaluate
    from perdure.reporting.text import number, table

    model = loading.load(folder, config, flags.after, flags.adapter, config.trainer.device())
    scores = evaluate(model, folder, config, flags.after)
    if flags.json:
        print(to_json(scores), end="")
        return
    validation = scores["validation"]
    rows = list(zip(scores["tasks"], scores["task_metrics"], scores["scores"], validation["scores"], strict=True))
    mix = f"of {' and '.join(dict.fromkeys(scores['task_metrics']))}" if scores["metric"] == "mixed" else ""
    rows.append(("average", mix, scores["average"], validation["average"]))
    more = [name for name in ("last_accuracy", "macro_f1", "routing_accuracy") if name in scores]
    rows += [(name.replace("_", " "), "", scores[name], validation[name]) for name in more]
    print(table([["task", "metric", "test", "validation"], *([t, m, number(a), number(b)] for t, m, a, b in rows)], 2))
    if probes := scores.get("probes"):
        lines = zip(probes["names"], probes["metrics"], map(number, probes["scores"]), strict=True)
        print(f"\n{table([['probe', 'metric', 'score'], *lines], 2)}")
