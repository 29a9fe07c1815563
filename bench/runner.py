"""Run each implementation of a case in a new process, which is timed while the others wait."""

import dataclasses
import functools
import importlib.metadata
import itertools
import multiprocessing
import os
import platform as host_platform
import traceback
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np

from bench.results import CaseRecord, Machine, MeasurementRecord, UnitCost
from bench.timing import Measurement, SkipReason, acquire_shared_lock, time_call

RECORDED_PACKAGES = "jax", "numpyro", "arviz", "gmmx", "scikit-learn", "scipy", "numpy", "pygam"
OPTIONAL_MODULES = "arviz", "gmmx", "orbax", "pygam", "sklearn"
FAILURE_PREFIX = "failed with"

type Implementation = Callable[..., Measurement | SkipReason]


@dataclasses.dataclass
class Case:
    title: str
    arguments: tuple[int | str, ...]
    implementations: dict[str, Implementation]
    """The first is the reference, normally jaxstat."""
    tolerance: float
    """The largest allowed difference between an output and the reference's."""
    prepare_inputs: Callable[..., bytes] | None = None
    """If given, converts `arguments` to the single argument of every implementation."""
    unit_cost: UnitCost | None = None


def call_in_new_process[T](
    platform: str | None, function: Callable[..., T], *arguments: object
) -> T | SkipReason:
    """Call `function` in a process that has imported JAX and has compiled nothing."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["bench.cases"])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(_call_on_platform, platform, function, *arguments).result()


_call_in_new_process_cached = functools.lru_cache(maxsize=4)(call_in_new_process)


def _call_on_platform[T](
    platform: str | None, function: Callable[..., T], *arguments: object
) -> T | SkipReason:
    acquire_shared_lock()
    if platform == "cpu":
        jax.config.update("jax_platforms", "cpu")
    warnings.simplefilter("ignore")
    try:
        result = function(*arguments)
    except ModuleNotFoundError as error:
        if error.name.split(".")[0] not in OPTIONAL_MODULES:
            raise
        return f"skipped: needs {error.name}"
    if isinstance(result, Measurement):  # Unpickling a JAX array would initialize the device.
        result.output = np.asarray(result.output)
    return result


def find_platforms() -> list[str]:
    return sorted({"cpu", call_in_new_process(None, jax.default_backend)})


def _get_cpu_name() -> str:
    import cpuinfo

    return cpuinfo.get_cpu_info()["brand_raw"]


def describe_machine() -> Machine:
    """Return the hardware, the package versions, and the peak rates that XLA achieves."""
    is_cpu = jax.default_backend() == "cpu"
    matrix_size, vector_size = (2048, 2**27) if is_cpu else (8192, 2**30)
    matrix, vector = jnp.ones((matrix_size, matrix_size)), jnp.ones(vector_size)
    _, product_timing = time_call(lambda: jnp.matmul(matrix, matrix, precision="highest"), 10)
    _, sum_timing = time_call(vector.sum, 10)
    versions = {item.name.lower(): item.version for item in importlib.metadata.distributions()}
    return Machine(
        device=_get_cpu_name() if is_cpu else jax.devices()[0].device_kind,
        num_cores=os.cpu_count(),
        versions={"Python": host_platform.python_version()}
        | {name: versions[name] for name in RECORDED_PACKAGES if name in versions},
        flops_per_second=2 * matrix_size**3 / product_timing.warm_seconds,
        bytes_per_second=vector.nbytes / sum_timing.warm_seconds,
    )


def run_cases(platform: str, cases: list[Case], num_jobs: int) -> Iterator[CaseRecord | SkipReason]:
    """Yield each case's record. Batches of `num_jobs` implementations compile in parallel."""

    def run_implementation(case: Case, name: str) -> Measurement | SkipReason:
        arguments = case.arguments
        try:
            if case.prepare_inputs is not None:
                arguments = [_call_in_new_process_cached(platform, case.prepare_inputs, *arguments)]
            return call_in_new_process(platform, case.implementations[name], *arguments)
        except Exception as error:
            traceback.print_exception(error)
            return f"{FAILURE_PREFIX} {type(error).__name__}"

    def run_batches() -> Iterator[Measurement | SkipReason]:
        tasks = [(case, name) for case in cases for name in case.implementations]
        for batch in itertools.batched(tasks, num_jobs):
            with ThreadPoolExecutor(num_jobs) as pool:
                yield from pool.map(run_implementation, *zip(*batch, strict=True))

    outcomes = run_batches()
    for case in cases:
        yield _make_case_record(case, {name: next(outcomes) for name in case.implementations})


def _make_case_record(
    case: Case, outcomes: dict[str, Measurement | SkipReason]
) -> CaseRecord | SkipReason:
    reference = next(iter(outcomes.values()))
    if isinstance(reference, str):
        return reference
    implementations = {
        name: outcome if isinstance(outcome, str) else _make_measurement_record(outcome, reference)
        for name, outcome in outcomes.items()
    }
    return CaseRecord(
        title=case.title,
        tolerance=case.tolerance,
        unit_cost=case.unit_cost,
        implementations=implementations,
    )


def _make_measurement_record(measurement: Measurement, reference: Measurement) -> MeasurementRecord:
    difference = np.abs(np.subtract(measurement.output, reference.output)).max()
    values = dict(measurement.timing._asdict(), work_units=measurement.work_units)
    return {
        field: float(f"{value:.4g}") if value is not None and np.isfinite(value) else None
        for field, value in (values | {"difference": difference}).items()
    }
