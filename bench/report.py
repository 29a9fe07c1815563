"""Write the stored results into the docs, between markers such as `<!-- bench: em -->`."""

import itertools
import re
from pathlib import Path

from bench.comparison import (
    SELF_COMPARISON_GROUPS,
    SizeSeries,
    compute_speedups,
    get_measurements,
    get_reference,
    get_seconds,
    get_size_series,
    has_consistent_outputs,
    iterate_cases,
)
from bench.plots import plot_devices, plot_speedups
from bench.results import CaseRecord, Machine, MeasurementRecord, Results
from bench.timing import INTERFACES

ROOT = Path(__file__).parents[1]
APPENDIX = "docs/benchmarks.md"
PAGES = APPENDIX, "docs/performance.md", "README.md"
# A shorter call is mostly Python overhead, and is not listed as slower than its baseline.
MIN_LISTED_SECONDS = 0.05
# The rows of the summary table: each task's group, and the prefix of its case's title.
HEADLINES = {
    "An EM step, 10⁶ rows of 2 columns": ("em", "N = 1,000,000, D = 2,"),
    "Gibbs sweeps, 10⁴ rows of 8 columns": ("sweeps", "N = 10,000, D = 8,"),
    "Effective draws of a mixture, 10⁴ rows": ("ess", "N = 10,000,"),
    "A spline on 10⁶ rows, with τ estimated": ("spline-fit", "N = 1,000,000,"),
    "10,000 small splines": ("many-splines", ""),
    "A BCa interval of a mean of 10⁴ rows": ("bootstrap", "mean, N = 10,000,"),
    "100 full-depth regression trees on 20,000 rows": ("trees", "trees, fit, N = 20,011,"),
    "A linear model and a spline stacked by leave-one-out, 2,000 rows": (
        "stack",
        "N = 2,000, D = 1",
    ),
}

type Row = dict[str, str]


def format_machine(platform: str, machine: Machine) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    return (
        f"**{platform.upper()}:** {machine['device']}, {machine['num_cores']} host cores; "
        f"{versions}. XLA reaches {machine['flops_per_second'] / 1e9:,.0f} GFLOP/s in a float32 "
        f"matrix product, and reads {machine['bytes_per_second'] / 1e9:,.0f} GB/s in a sum."
    )


def format_progress(case: CaseRecord) -> str:
    """Return one line for the terminal."""
    is_consistent, measurements = has_consistent_outputs(case), get_measurements(case)
    entries = []
    for name, record in case["implementations"].items():
        if name in measurements:
            difference = "" if is_consistent else f" difference {record['difference']}"
            record = " / ".join(_format_timing(measurements[name])) + difference
        entries.append(f"{name} {record}")
    speedups = " ".join(_format_ratio(speedup.ratio) for speedup in compute_speedups(case))
    status = "" if is_consistent else "DISAGREES "
    return f"  {case['title']}: {status}{speedups} [{'; '.join(entries)}]"


def _format_number(value: float | None) -> str:
    return "" if value is None else f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _format_ratio(ratio: float) -> str:
    return f"{ratio:,.0f}×" if ratio >= 10 else f"{ratio:.1f}×" if ratio >= 1 else f"{ratio:.2g}×"


def _format_timing(record: MeasurementRecord) -> list[str]:
    peak_mib = record["peak_bytes"] and record["peak_bytes"] / 2**20
    return list(map(_format_number, (record["first_seconds"], record["warm_seconds"], peak_mib)))


def _format_table(rows: list[Row], empty_text: str = "Not measured.") -> str:
    """Return a Markdown table without the columns that are empty."""
    if not rows:
        return empty_text
    names = [name for name in rows[0] if any(row[name] for row in rows)]
    lines = [names, ["---"] * len(names), *([row[name] for name in names] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _make_case_row(case: CaseRecord, machine: Machine, is_self_comparison: bool) -> Row:
    measurements, reference = get_measurements(case), get_reference(case)
    fastest, *slower = compute_speedups(case) or [None]
    row = {"Case": case["title"]}
    row |= zip(("First, s", "Warm, s", "Peak MiB"), _format_timing(reference), strict=True)
    for name in INTERFACES:
        seconds = get_seconds(measurements[name]) if name in measurements else None
        row[f"{name.capitalize()}, s"] = _format_number(seconds)
    baseline_column, ratio_column = (
        ("Compared with", "Ratio") if is_self_comparison else ("Fastest baseline", "Speedup")
    )
    row[baseline_column] = fastest.baseline if fastest else ""
    baseline_timing = _format_timing(measurements[fastest.baseline]) if fastest else [""] * 3
    row |= zip(("Its first", "Its warm", "Its peak"), baseline_timing, strict=True)
    row[ratio_column] = f"**{_format_ratio(fastest.ratio)}**" if fastest else ""
    row["Others"] = ", ".join(f"{name} {_format_ratio(ratio)}" for ratio, name in slower)
    units_per_second = reference["work_units"] / get_seconds(reference)
    for column, resource in ("Of peak FLOP/s", "flops"), ("Of bandwidth", "bytes"):
        cost = case["unit_cost"] and case["unit_cost"][resource]
        peak_rate = machine[f"{resource}_per_second"]
        row[column] = f"{cost * units_per_second / peak_rate:.0%}" if cost else ""
    return row


def _format_groups(results: Results, *groups: str) -> str:
    is_self_comparison = groups[0] in SELF_COMPARISON_GROUPS
    return _format_table(
        [
            {"Platform": platform.upper() if len(results) > 1 else ""}
            | _make_case_row(case, results[platform]["machine"], is_self_comparison)
            for platform, _, case in iterate_cases(results, *groups)
        ]
    )


def _format_machines(results: Results) -> str:
    return "\n\n".join(
        format_machine(platform, results[platform]["machine"])
        if platform in results
        else f"**{platform.upper()}: not measured.**"
        for platform in ("cpu", "gpu")
    )


def _format_slower_cases(results: Results) -> str:
    rows = []
    for platform, group, case in iterate_cases(results):
        if group in SELF_COMPARISON_GROUPS or not (speedups := compute_speedups(case)):
            continue
        seconds, (ratio, baseline) = get_seconds(get_reference(case)), speedups[0]
        if ratio < 1 and seconds > MIN_LISTED_SECONDS:
            rows.append(
                {
                    "Platform": platform.upper(),
                    "Group": group,
                    "Case": case["title"],
                    "Seconds": _format_number(seconds),
                    "Baseline": baseline,
                    "Speedup": _format_ratio(ratio),
                }
            )
    return _format_table(rows, "None.")


def _format_headline(results: Results) -> str:
    rows = []
    for task, (group, title_prefix) in HEADLINES.items():
        row = {"Task": task, "Speedup on the CPU": "", "Speedup on the GPU": ""}
        for platform, _, case in iterate_cases(results, group):
            if case["title"].startswith(title_prefix):
                row[f"Speedup on the {platform.upper()}"] = ", ".join(
                    f"{_format_ratio(ratio)} {name}" for ratio, name in compute_speedups(case)
                )
        rows.append(row)
    return _format_table(rows) + ("" if "gpu" in results else "\n\nGPU times are not measured.")


def _format_crossover(series: SizeSeries) -> str:
    """Return the smallest size from which the GPU is faster at every measured size."""
    if len(series) < 2:
        return "not measured"

    def is_gpu_faster(size: int) -> bool:
        gpu, cpu = (get_seconds(series[name][size]["jaxstat"]) for name in ("gpu", "cpu"))
        return gpu < cpu

    sizes = sorted(series["gpu"].keys() & series["cpu"], reverse=True)
    faster_sizes = list(itertools.takewhile(is_gpu_faster, sizes))
    return f"{faster_sizes[-1]:,}" if faster_sizes else "no size tried"


def _format_devices(results: Results) -> str:
    rows = []
    for task, series in get_size_series(results).items():
        row = {"Task": task, "Largest size": f"{max(map(max, series.values())):,}"}
        for platform in ("cpu", "gpu"):
            seconds = difference = ""
            if by_size := series.get(platform):
                seconds = _format_number(get_seconds(by_size[max(by_size)]["jaxstat"]))
                difference = f"{max(c['float64']['difference'] for c in by_size.values()):.1g}"
            row[f"{platform.upper()}, s"] = seconds
            row[f"{platform.upper()}'s largest difference from float64"] = difference
        rows.append(row | {"The GPU is faster from": _format_crossover(series)})
    return _format_table(rows)


# Any other marker is a list of groups.
SECTION_FORMATTERS = {
    "machines": _format_machines,
    "slower": _format_slower_cases,
    "headline": _format_headline,
    "devices": _format_devices,
}


def render_page(text: str, results: Results) -> str:
    """Return `text` with every marked section regenerated."""

    def render_section(match: re.Match[str]) -> str:
        marker = match[1]
        if marker in SECTION_FORMATTERS:
            section = SECTION_FORMATTERS[marker](results)
        else:
            section = _format_groups(results, *marker.split())
        return f"<!-- bench: {marker} -->\n\n{section}\n\n<!-- end -->"

    return re.sub(r"<!-- bench: (.*?) -->.*?<!-- end -->", render_section, text, flags=re.S)


def update_docs(results: Results, root: Path = ROOT) -> None:
    """Regenerate the tables and plots under `root`."""
    for page in (root / name for name in PAGES):
        page.write_text(render_page(page.read_text(encoding="utf-8"), results), encoding="utf-8")
    plot_devices(results, root / "docs" / "figures" / "bench_devices.png")
    plot_speedups(results, root / "docs" / "figures" / "bench_speedups.png")
