"""The records of `results.json`."""

import json
from pathlib import Path
from typing import TypedDict

from bench.timing import SkipReason

RESULTS_PATH = Path(__file__).with_name("results.json")


class MeasurementRecord(TypedDict):
    """The fields of `Timing`, and two more."""

    first_seconds: float | None
    warm_seconds: float | None
    peak_bytes: float | None
    work_units: float
    difference: float | None
    """The largest absolute difference from jaxstat's output; None if that is not finite."""


class UnitCost(TypedDict):
    """The floating-point operations and the bytes read that one unit of work requires."""

    flops: float
    bytes: float


class CaseRecord(TypedDict):
    title: str
    tolerance: float
    unit_cost: UnitCost | None
    implementations: dict[str, MeasurementRecord | SkipReason]
    """The first is the reference, normally jaxstat."""


class Machine(TypedDict):
    device: str
    num_cores: int
    versions: dict[str, str]
    flops_per_second: float
    bytes_per_second: float


class PlatformRecord(TypedDict):
    machine: Machine
    groups: dict[str, list[CaseRecord]]


type Results = dict[str, PlatformRecord]


def load_results() -> Results:
    return json.loads(RESULTS_PATH.read_text(encoding="utf-8"))


def save_results(results: Results) -> None:
    RESULTS_PATH.write_text(json.dumps(results, indent=1) + "\n", encoding="utf-8")


def is_same_machine(first: Machine, second: Machine) -> bool:
    return all(first[field] == second[field] for field in ("device", "num_cores", "versions"))
