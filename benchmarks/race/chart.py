"""A race's report, as bars."""

from pathlib import Path
from typing import Any

from benchmarks.race.table import conditions
from benchmarks.reports import Report
from logitpack.errors import InputError

FORMATS = (".svg", ".png", ".pdf")
_COLOURS = {"logitpack": "#1f6fb2", "hf": "#8c959f", "loop": "#c9ced4", "neuronx-loop": "#f0bd7e"}
_OTHER, _INK = "#d9822b", "#24292f"
_STYLE: Any = {"font.size": 10, "svg.hashsalt": "logitpack", "text.color": _INK}


def draw(report: Report, path: Path) -> None:
    """Each workload's bars are multiples of its first peer's speed."""
    import matplotlib
    from matplotlib.figure import Figure

    workloads = [each for each in report["workloads"] if len(each["results"]) > 1]
    if not workloads:
        raise InputError("there is no chart to draw, since no peer finished with the same answers")
    with matplotlib.rc_context(_STYLE):
        height = sum(len(workload["results"]) + 0.7 for workload in workloads)
        figure = Figure(figsize=(8, 1.5 + 0.24 * height), layout="constrained")
        axes, top, centres = figure.subplots(), 0.0, []
        legend: dict[str, Any] = {}
        for workload in workloads:
            results = workload["results"]
            centres.append(top + (len(results) - 1) / 2)
            legend |= _draw_workload(axes, workload, top)
            top += len(results) + 0.7
        peers = sorted({workload["results"][1]["contender"] for workload in workloads})
        axes.set_yticks(centres, [workload["name"] for workload in workloads])
        axes.set_ylim(top - 0.9, -0.8)
        axes.set_xlim(0, axes.get_xlim()[1] * 1.25)
        axes.set_xlabel(f"Speed, as a multiple of {' or '.join(peers)} (higher is better)")
        axes.set_title(conditions(report), loc="left", fontsize=9, wrap=True)
        axes.tick_params(axis="y", length=0)
        axes.spines[["top", "right"]].set_visible(False)
        labels = sorted(legend, key=lambda label: label == "at the peak")
        handles = [legend[label] for label in labels]
        figure.legend(handles, labels, loc="outside lower center", ncols=len(labels), frameon=False)
        figure.savefig(path, dpi=150, metadata={"Date": None} if path.suffix == ".svg" else None)


def _draw_workload(axes: Any, workload: dict[str, Any], top: float) -> dict[str, Any]:
    """Returns what the legend should name."""
    drawn, base = {}, workload["results"][1]["tokens_per_second"]
    for place, result in enumerate(workload["results"]):
        name, speed, seconds = result["contender"], result["tokens_per_second"], result["seconds"]
        y, length = top + place, speed / base
        label = (
            f"{length:.{1 if length >= 10 else 2}f}\N{MULTIPLICATION SIGN}  {speed:,.0f} tokens/s"
        )
        label += " (sample)" * (result["requests"] < workload["requests"])
        drawn[name] = axes.barh(y, length, 0.85, color=_COLOURS.get(name, _OTHER))
        ends = [length * seconds["median"] / pick(seconds["runs"]) for pick in (max, min)]
        axes.plot(ends, [y, y], color=_INK, linewidth=1)
        if place == 0 and result.get("share_of_peak"):
            ends.append(length / result["share_of_peak"])
            drawn["at the peak"] = axes.barh(y, ends[-1], 0.85, color="#d6e7f5", zorder=0)
        axes.annotate(
            label, (max(ends), y), (5, 0), textcoords="offset points", va="center", size=9
        )
    return drawn
