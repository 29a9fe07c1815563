"""Plot the stored results."""

import itertools
from pathlib import Path

from matplotlib.figure import Figure

from bench.comparison import (
    SELF_COMPARISON_GROUPS,
    compute_speedups,
    get_size_series,
    iterate_cases,
)
from bench.results import Results


def plot_devices(results: Results, path: Path) -> None:
    """Plot time against problem size for each task of the `devices` group."""
    series = get_size_series(results)
    figure = Figure((11, 6), layout="constrained")
    axes = figure.subplots(2, 3)
    for ax, task in itertools.zip_longest(axes.flat, series):
        if task is None:
            ax.set_axis_off()
            continue
        for color, (platform, by_size) in enumerate(series[task].items()):
            for call, style in ("warm", "o-"), ("first", ":"):
                seconds = [case["jaxstat"][f"{call}_seconds"] for case in by_size.values()]
                label = f"{platform.upper()}, {call}"
                ax.loglog(list(by_size), seconds, f"C{color}{style}", label=label)
        title, size_name = task.split(", by ")
        ax.set(title=title, xlabel=size_name, ylabel="seconds")
    figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="lower right")
    figure.savefig(path, dpi=80)


def plot_speedups(results: Results, path: Path) -> None:
    """Plot each case's speedup over its fastest baseline, by group."""
    figure = Figure((8, 7), layout="constrained")
    ax = figure.subplots()
    for platform, record in results.items():
        points = [
            (speedups[0].ratio, group)
            for _, group, case in iterate_cases({platform: record})
            if group not in SELF_COMPARISON_GROUPS and (speedups := compute_speedups(case))
        ]
        ax.semilogx(*zip(*points, strict=True), "o", alpha=0.6, label=platform.upper())
    ax.axvline(1, color="black")
    ax.axvline(2, color="gray", linestyle=":")
    ax.set(xlabel="speedup over the fastest baseline")
    ax.legend()
    figure.savefig(path, dpi=80)
