"""The page of one run."""

from collections.abc import Iterator, Mapping
from typing import Any

from perdure.analysis import probes
from perdure.analysis.history import Curve, History
from perdure.analysis.runs import flatten
from perdure.reporting import markup, of_classes, of_growth, of_predictions, text
from perdure.reporting.cells import Table, value_text
from perdure.reporting.figures import GREY, Figure, Trace, axes, grid_axes, heatmap, literal, named_ticks, series
from perdure.reporting.page import Page
from perdure.storage.folder import RunFolder

_BAND = "The band holds the extremes of the steps that each point stands for."


def page(folder: RunFolder, result: Mapping[str, Any] | None, history: History) -> Page:
    config = flatten(folder.read_config())
    title = f"{config.get('method', 'perdure')} on {config.get('benchmark', 'tasks')}"
    rows = [[key, value_text(value)] for key, value in config.items() if not key.endswith("_target_")]
    settings = markup.folded("Settings", markup.table(Table("", [["key", "value"], *rows], 2)))
    if result is None or "tasks" not in result:
        state = f"Failed: {result.get('error')}" if result else "It has not started."
        return Page(title, [markup.paragraph(state), settings])
    status = f"{result['status'].capitalize()} at step {history.step:,}, with seed {result['seed']}."
    facts = text.facts(result) if result["status"] != "running" else []
    metrics = [list(row) for row in zip(["", "test", "validation"], *text.metric_rows(result), strict=True)]
    matrix = [[name, *map(text.number, row)] for name, row in text.score_rows(result)]
    return Page(
        title,
        [
            markup.paragraph(status, result.get("error", ""), *facts),
            markup.warnings(text.warning_lines(result)),
            markup.table(Table(text.probe_change_note(result), metrics, 1)),
            *of_classes.figures(result),
            *matrix_figure(result),
            *_scores(result, history),
            *_probes(result),
            *of_predictions.parts(folder, result),
            *_growth(result),
            *_training(history),
            *_experts(history),
            markup.folded("The matrix as a table", markup.table(Table("", [["after", *result["tasks"]], *matrix], 1))),
            settings,
        ],
    )


def matrix_figure(result: Mapping[str, Any]) -> Iterator[Figure]:
    if rows := text.score_rows(result):
        # Scores have a scale of their own, so that a difference of a point does not look like a cliff.
        scale = {"zmin": 0, "zmax": 1} if result["higher_is_better"] else {"reversescale": True}
        layout = grid_axes("scored on", "after training", result["tasks"], [name for name, _ in rows])
        yield Figure(
            "matrix",
            f"Test {text.metric_words(result['task_metrics'])} matrix",
            [heatmap([row for _, row in rows], **scale)],
            layout,
        )


def _scores(result: Mapping[str, Any], history: History) -> Iterator[Figure]:
    traces, dense = [], any(len(curve.points()["step"]) > 30 for curve in history.scores.values())
    for number, (name, untrained) in enumerate(zip(result["tasks"], result["untrained"], strict=True)):
        if number in history.scores:
            *band, line = _curve(name, history.scores[number], number)
            if untrained is not None:
                line |= {"x": [0, *line["x"]], "y": [untrained, *line["y"]]}
            traces += [*band, line | {"mode": "lines+markers", "marker": line["marker"] | {"size": 3 if dense else 7}}]
    if traces and len(result["tasks"]) > 1:
        note = "Solid rules are task boundaries, and dotted ones growth."
        layout = _over_steps(f"test {text.metric_words(result['task_metrics'])}", history)
        if max(map(len, result["tasks"])) > 20:  # beside the plot, they would take half of its width
            layout |= {"legend": {"orientation": "h", "y": -0.25}, "height": 400}
        yield Figure("scores", "Each task's score over time", traces, layout, note)


def _probes(result: Mapping[str, Any]) -> Iterator[str | Figure]:
    """Their table, and a figure for each metric: a perplexity on the same axis would flatten an accuracy."""
    if not (curves := probes.curves(result)):
        return
    yield markup.table(Table(text.PROBES_CAPTION, text.probe_rows(result), 1))
    points = ["untrained", *result["tasks"]]
    ticks = named_ticks(points, 16) if len(points) <= 12 else {}
    for metric in dict.fromkeys(probe.metric for probe in curves):
        alike = [probe for probe in curves if probe.metric == metric]
        traces = [
            series(probe.name, range(len(curves[probe])), curves[probe], number, "lines+markers")
            for number, probe in enumerate(alike)
        ]
        span = {"range": [-0.2, len(points) - 0.8]}
        layout = axes("after training" if ticks else "tasks learned", metric, xaxis=ticks | span, showlegend=True)
        note = f"{'Higher' if alike[0].higher_is_better else 'Lower'} is better."
        yield Figure(f"probes-{metric}", f"Probes over the tasks: {metric}", traces, layout, note)


def _growth(result: Mapping[str, Any]) -> Iterator[str]:
    if rows := of_growth.rows(result):
        table = markup.table(Table("Growth", rows, 3))
        yield table if len(rows) <= 16 else markup.folded(f"The {len(rows) - 1} decisions on growth", table)


def _training(history: History) -> Iterator[Figure]:
    curves = dict(history.training)
    if "loss" in curves:
        traces = _curve("training", curves.pop("loss"), 0)
        for number, curve in enumerate(history.validation.values()):
            shared = {"legendgroup": "validation", "showlegend": not number}
            traces.append(
                _curve("validation", curve, 1)[-1] | shared | {"mode": "lines+markers", "marker": {"size": 4}}
            )
        yield Figure("loss", "Loss", traces, _over_steps("task loss", history), _BAND * history.training["loss"].pooled)
    singles = {"lr": "Learning rate", "grad_norm": "Gradient norm"}
    if terms := [
        trace for n, name in enumerate(c for c in curves if c not in singles) for trace in _curve(name, curves[name], n)
    ]:
        yield Figure(
            "penalty", "Penalty and other terms", terms, _over_steps("added to the loss", history, showlegend=True)
        )
    for name, title in singles.items():
        if name in curves:
            yield Figure(
                name, title, _curve(title, curves[name], 0), _over_steps(title.lower(), history, showlegend=False)
            )
    for name, curve in history.logged.items():
        yield Figure(f"logged-{name}", name, _curve(name, curve, 0), _over_steps("logged", history, showlegend=False))
    if history.counts:
        points = {name: curve.points() for name, curve in history.counts.items()}
        traces = [
            series(name, p["step"], p["high"], number) for number, (name, p) in enumerate(reversed(points.items()))
        ]
        yield Figure("skips", "Steps clipped and skipped", traces, _over_steps("steps so far", history))


def _experts(history: History) -> Iterator[Figure]:
    if not history.telemetry:
        return
    for name, title, axis in (
        ("sparsity", "Sparsity of each block", "share of weights at zero"),
        ("busiest", "Load of each block's busiest expert", "share of tokens"),
    ):
        traces = [
            t for block, curve in history.blocks[name].items() for t in _curve(f"block {block + 1}", curve, block)
        ]
        marked = [trace if "fill" in trace else trace | {"mode": "lines+markers"} for trace in traces]
        yield Figure(name, title, marked, _over_steps(axis, history, showlegend=True))
    for name, title in (
        ("expert_share", "Experts' share of tokens"),
        ("expert_weight", "Experts' relative weight size"),
    ):
        values = history.telemetry[name]
        ticks = ([str(number + 1) for number in range(count)] for count in (len(values[0]), len(values)))
        note = f"At step {history.telemetry['step']:,}."
        yield Figure(name, title, [heatmap(values)], grid_axes("expert", "block", *ticks), note)


def _curve(name: str, curve: Curve, number: int) -> list[Trace]:
    """The line comes last, after its band if it has one."""
    points = curve.points()
    line = series(name, points["step"], points["mean"], number, legendgroup=literal(name))
    line["line"]["width"] = 1.2 if len(points["step"]) > 200 else 1.8
    if not curve.pooled:
        return [line]
    outline = {"x": points["step"] + points["step"][::-1], "y": points["high"] + points["low"][::-1]}
    shading = {"fill": "toself", "fillcolor": line["line"]["color"], "opacity": 0.22, "line": {"width": 0}}
    return [line | outline | shading | {"showlegend": False, "hoverinfo": "skip"}, line]


def _over_steps(y: str, history: History, **more: Any) -> dict[str, Any]:
    def rule(step: int, dash: str) -> dict[str, Any]:
        place = {"type": "line", "x0": step, "x1": step, "yref": "paper", "y0": 0, "y1": 1, "layer": "below"}
        return place | {"line": {"color": GREY, "width": 1, "dash": dash}}

    shapes = [rule(step, "solid") for step in history.starts.values() if step] + [
        rule(s, "dot") for s in history.growth
    ]
    above = {"yref": "paper", "y": 1, "yanchor": "bottom", "xanchor": "left", "showarrow": False, "font": {"size": 11}}
    names = [{"x": step, "text": literal(task[:12]), **above} for task, step in history.starts.items()]
    span = {"range": [0, 1.02 * max(1, history.step)]}
    return axes("step", y, xaxis=span, shapes=shapes, annotations=names if len(names) <= 6 else [], **more)
