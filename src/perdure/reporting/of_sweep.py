"""The page of a comparison."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from perdure.analysis.comparison import Comparison
from perdure.analysis.groups import Group, Section
from perdure.analysis.history import History
from perdure.analysis.runs import Run
from perdure.analysis.statistics import Estimate
from perdure.metrics import Score, mean_of_all
from perdure.reporting import markup, tables
from perdure.reporting.cells import label, ranks, short_name, value_text
from perdure.reporting.figures import GREY, Figure, Trace, axes, grid_axes, heatmap, literal, named_ticks, series
from perdure.reporting.page import Page
from perdure.reporting.text import metric_words

_MOST = 14  # series in a figure; more could not be told apart
_MOST_PROBES = 12  # that get a figure each

Link = Callable[[Path], str]


def page(comparison: Comparison, title: str, link: Link, running: Mapping[Path, History] | None = None) -> Page:
    parts: list[Any] = [markup.paragraph(note) for note in tables.notes(comparison)]
    parts += filter(None, [markup.warnings(tables.warnings(comparison))])
    if running:
        parts += _running(running, link)
    for number, section in enumerate(comparison.sections):
        scores = map(markup.table, tables.score_tables(comparison, section))
        others = map(markup.table, tables.further_tables(comparison, section))
        figures = [*_ranking(section, comparison.metric), *_trade_off(section), *_over_tasks(section)]
        figures += [*_probes(section), *_against_values(section, comparison.metric), *_matrix(section)]
        if number:
            for figure in figures:
                figure.name += f"-{number + 1}"
        links = {f"#{group.rank} {label(group, section.keys)}": _links_to_runs(group, link) for group in section.groups}
        parts += [*scores, *figures, *others, markup.folded("Each run's report", markup.links(links))]
    parts += map(markup.table, tables.left_out(comparison))
    if stopped := {
        run.folder.name: {"report": link(run.folder)}
        for run in comparison.skipped
        if run.status in ("failed", "interrupted")
    }:
        parts.append(markup.links(stopped))
    return Page(title, parts or [markup.paragraph("There are no runs here yet.")])


def _links_to_runs(group: Group, link: Link) -> dict[str, str]:
    def order(run: Run) -> str:
        return f" in order {value_text(run.class_order)}" if group.has_class_orders else ""

    return {f"seed {run.seed}{order(run)}": link(run.folder) for run in group.runs}


def pareto_front(points: Sequence[tuple[float, float]]) -> list[int]:
    """The points that no other beats, where less is better in both coordinates; from left to right."""
    front: list[int] = []
    for index in sorted(range(len(points)), key=points.__getitem__):
        if not front or points[index][1] < points[front[-1]][1] or points[index] == points[front[-1]]:
            front.append(index)
    return front


def _running(running: Mapping[Path, History], link: Link) -> Iterator[Any]:
    yield markup.links({path.name: {f"step {history.step:,}": link(path)} for path, history in running.items()})
    curves = {
        path.name: h.training["loss"].points() for path, h in list(running.items())[:_MOST] if "loss" in h.training
    }
    if traces := [series(name, p["step"], p["mean"], number) for number, (name, p) in enumerate(curves.items())]:
        yield Figure(
            "running",
            "Loss of the runs under way",
            traces,
            axes("step", "task loss", showlegend=True, **_below(traces)),
            wide=True,
        )


def _below(traces: Sequence[Trace]) -> dict[str, Any]:
    """A legend under the plot, with room for all of it: an exported figure cannot scroll."""
    side_by_side = max(1, 70 // (9 + max(len(trace["name"]) for trace in traces)))
    legend = {"orientation": "h", "yref": "container", "y": 0, "yanchor": "bottom", "maxheight": 0.9}
    return {"legend": legend, "height": 340 + 20 * -(-len(traces) // side_by_side)}


def _margins(estimates: Sequence[Estimate]) -> dict[str, Any]:
    margins = [None if e.high is None or e.mean is None else e.high - e.mean for e in estimates]
    return {"type": "data", "array": margins, "thickness": 1.2, "width": 3}


def _cut_short(section: Section, limit: int) -> str:
    return f" The best {limit} of {len(section.groups)} settings." if len(section.groups) > limit else ""


def _meaning(section: Section, metric: str) -> str:
    """What the metric is a mean of, where its name does not say."""
    if metric == "probe_change":
        return f" {tables.probe_change_note(section)}"
    if section.result["metric"] == "mixed":
        return f" Each is a mean over the tasks' {metric_words(section.result['task_metrics'])}."
    return ""


def _ranking(section: Section, metric: str) -> Iterator[Figure]:
    groups = section.groups[:40]
    estimates = [group.metrics[metric] for group in groups]
    values, places = zip(*((v, row) for row, estimate in enumerate(estimates) for v in estimate.values), strict=True)
    traces = [
        series("a seed", values, places, 0, "markers", marker={"color": GREY, "symbol": "line-ns-open", "size": 11}),
        series("mean", [e.mean for e in estimates], range(len(groups)), 0, "markers", error_x=_margins(estimates)),
    ]
    rows = named_ticks([short_name(group, section) for group in groups], 64) | {"range": [len(groups) - 0.5, -0.5]}
    layout = axes(f"test {metric.replace('_', ' ')}", "", yaxis=rows, height=max(220, 90 + 22 * len(groups)))
    order = "the order of their validation average" if metric == "probe_change" else "their order on validation data"
    note = f"In {order}, with 95% intervals." + _cut_short(section, 40) + _meaning(section, metric)
    yield Figure("ranking", "Settings and their seeds", traces, layout, note, wide=True)


def _trade_off(section: Section) -> Iterator[Figure]:
    sign = -1 if section.result["higher_is_better"] else 1
    means = ((g, g.metrics["forgetting"].mean, g.metrics["learning"].mean) for g in section.groups)
    known = [(group, x, y) for group, x, y in means if x is not None and y is not None]
    if not known:
        return
    front = [known[index] for index in pareto_front([(x, sign * y) for _, x, y in known])]
    line = {"color": GREY, "shape": "hv", "dash": "dash", "width": 1.5}
    traces = [series("Pareto front", [x for _, x, _ in front], [y for _, _, y in front], 0, line=line)]
    families: dict[str, list[tuple[Group, float, float]]] = {}
    for point in known:
        family = short_name(point[0], section) if len(known) <= 7 else str(point[0].setting.get("method"))
        families.setdefault(family, []).append(point)
    for number, (family, points) in enumerate(families.items()):
        groups, xs, ys = zip(*points, strict=True)
        trace = series(family, xs, ys, number, "markers", hovertext=[literal(short_name(g, section)) for g in groups])
        traces.append(trace | {"hoverinfo": "text+x+y", "marker": trace["marker"] | {"size": 10}})
    note = "Means on test data. No setting beats one on the front in both." + _meaning(section, "forgetting")
    yield Figure(
        "trade-off", "Learning against forgetting", traces, axes("forgetting", "learning", **_below(traces)), note
    )


def _over_tasks(section: Section) -> Iterator[Figure]:
    tasks = len(section.result["tasks"])
    traces, over_rows = [], all(group.is_class_incremental for group in section.groups)

    def so_far(run: Run, last: int) -> Score:
        return run.result["seen"][last] if over_rows else mean_of_all(run.result["matrix"][last][: last + 1])

    for number, group in enumerate(section.groups[:_MOST] if tasks > 1 else []):
        rows = ([so_far(run, last) for run in group.runs] for last in range(tasks))
        traces.append(
            series(
                short_name(group, section), range(1, tasks + 1), list(map(mean_of_all, rows)), number, "lines+markers"
            )
        )
    if traces:
        layout = axes(
            "tasks learned",
            f"{'' if over_rows else 'mean '}test {metric_words(section.result['task_metrics'])}",
            xaxis={"dtick": 1 + tasks // 16},
            showlegend=True,
            **_below(traces),
        )
        title = "Accuracy on all classes so far" if over_rows else "Mean score on the tasks so far"
        yield Figure("over-tasks", title, traces, layout, _cut_short(section, _MOST))


def _probes(section: Section) -> Iterator[Figure]:
    """A figure for each probe, with a line for each setting that has it."""
    tasks = len(section.result["tasks"])
    for index, groups in enumerate(section.by_probes):
        probes = list(groups[0].probes)
        for probe in probes[:_MOST_PROBES]:
            traces = []
            for group in groups[:_MOST]:
                estimates = [group.probes[probe].untrained, *group.probes[probe].after]
                means, name = [estimate.mean for estimate in estimates], short_name(group, section)
                traces.append(series(name, range(tasks + 1), means, group.rank - 1, "lines+markers"))
            ticks = {"dtick": 1 + tasks // 16}
            layout = axes("tasks learned", probe.metric, xaxis=ticks, showlegend=True, **_below(traces))
            note = f"{'Higher' if probe.higher_is_better else 'Lower'} is better. Means over seeds; 0 is untrained."
            if len(groups) > _MOST:
                note += f" The best {_MOST} of {len(groups)} settings."
            if len(probes) > _MOST_PROBES:
                note += f" The first {_MOST_PROBES} of {len(probes)} probes have a figure."
            title = f"Probe {probe.name}" + (f" of {ranks(groups)}" if len(section.by_probes) > 1 else "")
            yield Figure(f"probe-{probe.name}" + (f"-set{index + 1}" if index else ""), title, traces, layout, note)


def _against_values(section: Section, metric: str) -> Iterator[Figure]:
    """For each number that was swept, a line through the settings that differ in nothing else."""
    if metric == "probe_change" and len(section.by_probes) != 1:
        return  # a line would join scores on different probes
    for key in section.keys:
        lines: dict[str, list[Group]] = {}
        others = Section(section.groups, [other for other in section.keys if other != key])
        for group in section.groups:
            if type(group.setting.get(key)) in (int, float):
                lines.setdefault(short_name(group, others), []).append(group)
        swept = {name: groups for name, groups in lines.items() if len(groups) > 1}
        scattered = [group for groups in lines.values() for group in groups]
        if not swept and len({group.setting.get("method") for group in scattered}) != 1:
            continue  # it only goes with the method
        traces = []
        for number, (name, groups) in enumerate(list((swept or {"settings": scattered}).items())[:_MOST]):
            groups.sort(key=lambda group: group.setting[key])
            estimates, x = [group.metrics[metric] for group in groups], [group.setting[key] for group in groups]
            mode = "lines+markers" if swept else "markers"
            traces.append(series(name, x, [e.mean for e in estimates], number, mode, error_y=_margins(estimates)))
        values = [value for trace in traces for value in trace["x"]]
        scale = {"type": "log", "dtick": 1} if 0 < 30 * min(values) <= max(values) else {}
        layout = axes(key, f"test {metric.replace('_', ' ')}", xaxis=scale, **_below(traces))
        note = f"The first {_MOST} of {len(swept)} lines." if len(swept) > _MOST else ""
        note += _meaning(section, metric)
        yield Figure(f"against-{key}", f"{metric.replace('_', ' ').capitalize()} against {key}", traces, layout, note)


def _matrix(section: Section) -> Iterator[Figure]:
    best, tasks = section.groups[0], section.result["tasks"]
    cells = [
        [mean_of_all([r.result["matrix"][i][j] for r in best.runs]) for j in range(len(tasks))]
        for i in range(len(tasks))
    ]
    if any(run.result["tasks"] != tasks for run in best.runs):
        tasks = [f"task {number + 1}" for number in range(len(tasks))]
    scale = {"zmin": 0, "zmax": 1} if section.result["higher_is_better"] else {"reversescale": True}
    layout = grid_axes("scored on", "after training", tasks, tasks)
    yield Figure(
        "matrix",
        "The matrix of the first setting",
        [heatmap(cells, **scale)],
        layout,
        f"{short_name(best, section)}; means over seeds.",
    )
