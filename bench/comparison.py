"""Compare the stored measurements of a case's implementations."""

from collections.abc import Iterator
from typing import NamedTuple

from bench.results import CaseRecord, MeasurementRecord, Results
from bench.timing import INTERFACES

# These groups compare jaxstat with itself, not with a baseline.
SELF_COMPARISON_GROUPS = {
    "missing",
    "gradient",
    "scaling",
    "memory-mapped",
    "chains-memory",
    "progress-overhead",
    "devices",
}

# By platform, then by problem size: the measurements of jaxstat and of its float64 reference.
type SizeSeries = dict[str, dict[int, dict[str, MeasurementRecord]]]


class Speedup(NamedTuple):
    ratio: float
    """The baseline's time divided by jaxstat's."""
    baseline: str


def iterate_cases(results: Results, *groups: str) -> Iterator[tuple[str, str, CaseRecord]]:
    """Yield each platform, group and case, from all groups if none is named."""
    for platform, record in results.items():
        for group in groups or record["groups"]:
            yield from ((platform, group, case) for case in record["groups"].get(group, []))


def get_measurements(case: CaseRecord) -> dict[str, MeasurementRecord]:
    """Return the implementations that ran, with warm times scaled to the reference's work."""
    measurements = {}
    for name, record in case["implementations"].items():
        if isinstance(record, dict):
            scale = get_reference(case)["work_units"] / record["work_units"]
            warm_seconds = record["warm_seconds"] and scale * record["warm_seconds"]
            measurements[name] = record | {"warm_seconds": warm_seconds}
    return measurements


def get_reference(case: CaseRecord) -> MeasurementRecord:
    return next(iter(case["implementations"].values()))


def get_seconds(record: MeasurementRecord) -> float:
    """Return the warm time, or the first call's if there was no other call."""
    return record["warm_seconds"] or record["first_seconds"]


def has_consistent_outputs(case: CaseRecord) -> bool:
    differences = [record["difference"] for record in get_measurements(case).values()]
    return all(value is not None and value <= case["tolerance"] for value in differences)


def compute_speedups(case: CaseRecord) -> list[Speedup]:
    """Return the speedup over each baseline per unit of work, the fastest baseline first."""
    (_, reference_time), *baseline_times = [
        (name, get_seconds(record) / record["work_units"])
        for name, record in case["implementations"].items()
        if isinstance(record, dict) and name not in INTERFACES and get_seconds(record)
    ]
    return sorted(Speedup(time / reference_time, name) for name, time in baseline_times)


def get_size_series(results: Results) -> dict[str, SizeSeries]:
    """Return the `devices` group by task."""
    series: dict[str, SizeSeries] = {}
    for platform, _, case in iterate_cases(results, "devices"):
        task, size = case["title"].split(": ")
        by_size = series.setdefault(task, {}).setdefault(platform, {})
        by_size[int(size.replace(",", ""))] = get_measurements(case)
    return series
