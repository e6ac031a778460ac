"""Draw learning curves and print a table of scores, grouped by the flags that differ.

python tools/plot.py runs
python tools/plot.py runs/Pong* --x time --out pong.svg --table pong.csv
"""

import importlib.util
import math
import sys
import textwrap
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

sys.path.insert(1, str(Path(__file__).resolve().parents[1]))

from common.errors import UserError, plain_errors
from common.extras import missing_extra
from tools.results.records import Groups, Record, find_records, group_records
from tools.scripts.options import parse_options

import numpy as np
import tyro

EVALUATIONS = "eval/episodic_return"
POINTS = 60  # along each curve
INSIDE = 6  # the most groups whose legend fits over the curves
MARKERS = ("", *"s^DvxP*<>")  # a new one each time that the colours run out


@dataclass
class Options:
    runs: tyro.conf.Positional[list[Path]]  # run folders, or folders that hold them
    x: Literal["steps", "time"] = "steps"  # what to plot against
    metric: str = "charts/episodic_return"  # any name in metrics.csv, such as eval/episodic_return
    out: Path = Path("plot.png")  # the picture: .png or .svg
    table: Path | None = None  # also write the table: .md or .csv


def require_extra() -> None:
    if not all(map(importlib.util.find_spec, ("matplotlib", "scipy"))):
        raise missing_extra("plotting", "plot", "matplotlib scipy")


def curves(runs: list[Record], metric: str, x: str) -> tuple[np.ndarray, np.ndarray]:
    """A grid, and each run's local mean on it as [runs, points]: NaN where a run has no data."""
    series = [run.metrics[metric] for run in runs if metric in run.metrics]
    places = [rows[:, 0] if x == "steps" else rows[:, 1] / 60 for rows in series]
    grid = np.linspace(min(p.min() for p in places), max(p.max() for p in places), POINTS)
    width, lines = (grid[1] - grid[0]) or 1, []
    for place, rows in zip(places, series, strict=True):
        _, bins, counts = np.unique(
            ((place - grid[0]) / width).round(), return_inverse=True, return_counts=True
        )
        centres, means = (np.bincount(bins, column) / counts for column in (place, rows[:, 2]))
        line = np.interp(grid, centres, means)
        covered = (grid >= place.min() - width) & (grid <= place.max() + width)
        lines.append(np.where(covered, line, np.nan))
    return grid, np.array(lines)


def band(lines: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean over runs, and half the width of its 95% Student's t interval."""
    from scipy import stats

    present = np.ma.masked_invalid(lines)
    counts = present.count(axis=0)
    margin = present.std(axis=0, ddof=1) / np.sqrt(counts) * stats.t.ppf(0.975, counts - 1)
    return present.mean(axis=0).filled(np.nan), margin.filled(np.nan)


def metric_to_draw(by_label: dict[str, list[Record]], metric: str) -> str:
    """The evaluations stand in for training returns if a group has ended no training episode."""

    def groups_with(name: str) -> int:
        return sum(any(name in run.metrics for run in runs) for runs in by_label.values())

    if metric == Options.metric and groups_with(EVALUATIONS) > groups_with(metric):
        return EVALUATIONS
    return metric


def draw_env(axes: Any, by_label: dict[str, list[Record]], looks: Any, options: Options) -> None:
    handles, labels, bands = [], [], []
    for label, runs in by_label.items():
        if not any(options.metric in run.metrics for run in runs):
            continue
        grid, lines = curves(runs, options.metric, options.x)
        (mean, margin), (colour, marker) = band(lines), looks[label]
        whole = np.where(np.isnan(lines).any(0), np.nan, mean)
        axes.plot(grid, mean, color=colour, linestyle=":")  # seen only where some runs have ended
        marker = marker or ("o" if grid[0] == grid[-1] else "")
        handles += axes.plot(grid, whole, color=colour, marker=marker, markevery=6, markersize=4)
        bands.append((grid, mean - margin, mean + margin, colour))
        axes.plot(grid, lines.T, color=colour, alpha=0.25, linewidth=0.5)
        seeds = f"{len(lines)} seed{'' if len(lines) == 1 else 's'}"
        labels.append(textwrap.fill(f"{label} ({seeds})", 70, break_on_hyphens=False))
    axes.set_ylim(axes.get_ylim())  # by the lines alone: with few seeds, a band can dwarf them
    for grid, low, high, colour in bands:
        axes.fill_between(grid, low, high, color=colour, alpha=0.15, linewidth=0)
    if handles:
        below = {"loc": "upper left", "bbox_to_anchor": (0, 0), "borderaxespad": 5}  # in ems
        below = below if len(handles) > INSIDE else {}
        axes.legend(handles, labels, fontsize="small", frameon=False, **below)


def draw(groups: Groups, options: Options) -> None:
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    labels = list(dict.fromkeys(label for by_label in groups.values() for label in by_label))
    palette = matplotlib.colormaps["tab10"]
    looks = {label: (palette(i % 10), MARKERS[i // 10 % 10]) for i, label in enumerate(labels)}
    legends = [by_label for by_label in groups.values() if len(by_label) > INSIDE]
    lines = max((sum(1 + (len(label) + 12) // 70 for label in each) for each in legends), default=0)
    columns = min(len(groups), 2 if len(groups) <= 4 else 4)
    rows = math.ceil(len(groups) / columns)
    with matplotlib.rc_context({"text.parse_math": False}):
        figure = Figure(figsize=(6.4 * columns, (3.8 + 0.22 * lines) * rows), layout="constrained")
        for index, (env, by_label) in enumerate(groups.items(), 1):
            axes = figure.add_subplot(rows, columns, index)
            metric = metric_to_draw(by_label, options.metric)
            draw_env(axes, by_label, looks, replace(options, metric=metric))
            axes.set(title=env, ylabel=metric.removeprefix("charts/"))
            axes.set_xlabel("steps" if options.x == "steps" else "minutes")
            if options.x == "steps":
                axes.xaxis.set_major_formatter(EngFormatter(sep=""))
            axes.spines[["top", "right"]].set_visible(False)
            axes.grid(alpha=0.25)
        figure.savefig(options.out, dpi=110)


def plot(options: Options) -> None:
    require_extra()
    from tools.results import tables

    if options.out.suffix.lower() not in (".png", ".svg"):
        raise UserError(f"--out must end in .png or .svg, not {options.out}")
    if options.table and options.table.suffix.lower() not in (".md", ".csv"):
        raise UserError(f"--table must end in .md or .csv, not {options.table}")
    if options.table and options.table.name == "metrics.csv":
        raise UserError("metrics.csv is the name of a run's own log: choose another --table")
    records = find_records(options.runs)
    known = sorted({name for record in records for name in record.metrics})
    if options.metric not in known and options.metric != Options.metric:
        raise UserError(f"no run has --metric {options.metric}: choose from {', '.join(known)}")

    groups = group_records(records)
    scores, atari = tables.score_table(groups), tables.atari_table(groups)
    text = "\n".join(tables.markdown(table) for table in (scores, atari) if table)
    print(text, *tables.comparisons(groups), sep="\n")
    files = {}
    if options.table and options.table.suffix.lower() == ".md":
        files[options.table] = text
    elif options.table:
        files[options.table] = tables.csv_text(scores)
        if atari:
            files[options.table.with_stem(f"{options.table.stem}_atari")] = tables.csv_text(atari)
    try:
        for path in (options.out, *files):
            path.parent.mkdir(parents=True, exist_ok=True)
        for path, content in files.items():
            path.write_text(content, encoding="utf-8")
        draw(groups, options)
    except OSError as error:
        raise UserError(
            f"can't write {error.filename} ({error.strerror}): choose another"
        ) from None
    print("Wrote", ", ".join(map(str, (options.out, *files))), file=sys.stderr)


def main(argv: list[str]) -> None:
    plot(parse_options(Options, argv, __doc__))


if __name__ == "__main__":
    with plain_errors():
        main(sys.argv[1:])
