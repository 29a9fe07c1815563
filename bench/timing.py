"""Time one implementation. Each runs in its own process, so that peak memory is its own."""

import contextlib
import dataclasses
import fcntl
import functools
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, TYPE_CHECKING, NamedTuple

import jax
import numpy as np
from jax.typing import ArrayLike

if TYPE_CHECKING:
    from numpyro.infer import NUTS

# A call is repeated for about TARGET_SECONDS, up to MAX_REPEAT_FACTOR times its minimum count.
TARGET_SECONDS, MAX_REPEAT_FACTOR = 0.5, 20
# The implementations that are jaxstat through another interface, and so are not baselines.
INTERFACES = JIT, ADAPTER, MESH = "under jit", "adapter", "one device per core"


class Timing(NamedTuple):
    """The cost of a call. A value that was not measured is None."""

    first_seconds: float | None
    """The first call, which includes compilation."""
    warm_seconds: float | None
    """The fastest later call."""
    peak_bytes: float | None
    """Device memory on a GPU, and the whole process's memory on a CPU."""


@dataclasses.dataclass
class Measurement:
    timing: Timing
    output: ArrayLike = 0.0
    """The value on which the implementations of a case must agree."""
    work_units: float = 1
    """The work in one call. Times are compared per unit."""


type SkipReason = str


@functools.cache
def acquire_shared_lock() -> IO[str]:
    """Take the lock that processes share while they compile, and hold exclusively to time."""
    lock_file = Path(__file__).open()  # noqa: SIM115
    fcntl.flock(lock_file, fcntl.LOCK_SH)
    return lock_file


@contextlib.contextmanager
def _hold_exclusive_lock() -> Iterator[None]:
    fcntl.flock(acquire_shared_lock(), fcntl.LOCK_EX)
    yield
    fcntl.flock(acquire_shared_lock(), fcntl.LOCK_SH)


def _time_once[T](call: Callable[[], T]) -> tuple[T, float]:
    start = time.perf_counter()
    result = jax.block_until_ready(call())
    return result, time.perf_counter() - start


def _get_peak_bytes() -> int:
    device = jax.devices()[0]
    if device.platform != "cpu":
        return device.memory_stats()["peak_bytes_in_use"]
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit


def time_call[T](call: Callable[[], T], min_repeats: int = 1) -> tuple[T, Timing]:
    """Time a first call and at least `min_repeats` more. Return the last result."""
    if not min_repeats:
        with _hold_exclusive_lock():
            result, first_seconds = _time_once(call)
        return result, Timing(first_seconds, None, _get_peak_bytes())
    result, first_seconds = _time_once(call)
    warm_times = []
    with _hold_exclusive_lock():
        while len(warm_times) < min_repeats or (
            len(warm_times) < MAX_REPEAT_FACTOR * min_repeats and sum(warm_times) < TARGET_SECONDS
        ):
            del result  # Otherwise two results would count toward the peak memory.
            result, seconds = _time_once(call)
            warm_times.append(seconds)
    return result, Timing(first_seconds, min(warm_times), _get_peak_bytes())


def measure_r_script(
    package: str, table: np.ndarray, arguments: tuple[float, ...], work_units: float = 1
) -> Measurement | SkipReason:
    """Run `package`.R, which times itself and prints the seconds followed by its output."""
    skip_reason = f"skipped: needs R and {package} (Debian's r-cran-{package})"
    if shutil.which("Rscript") is None:
        return skip_reason
    with tempfile.TemporaryDirectory() as directory, _hold_exclusive_lock():
        path, script = Path(directory) / "table", Path(__file__).with_name(f"{package}.R")
        table.astype(np.float64).tofile(path)
        command = map(str, ("Rscript", script, path, *table.shape, *arguments))
        output = subprocess.run(list(command), capture_output=True, text=True, check=True).stdout
    if not output:
        return skip_reason
    seconds, *output = map(float, output.split())
    return Measurement(Timing(None, seconds, None), np.array(output), work_units)


def time_nuts(
    kernel: "NUTS", model_arguments: tuple[object, ...], num_chains: int
) -> tuple[dict[str, jax.Array], Timing]:
    """Time NUTS, compiled once. A CPU runs four chains in sequence, since `vmap` would wait."""
    from numpyro.infer import MCMC

    def sample_chain(key: jax.Array) -> dict[str, jax.Array]:
        sampler = MCMC(kernel, num_warmup=500, num_samples=2000, progress_bar=False)
        sampler.run(key, *model_arguments)
        return sampler.get_samples()

    is_cpu = jax.default_backend() == "cpu"
    keys = jax.random.split(jax.random.key(0), 4 if is_cpu else num_chains)
    sample_chains = jax.jit(
        functools.partial(jax.lax.map, sample_chain) if is_cpu else jax.vmap(sample_chain)
    )
    return time_call(lambda: sample_chains(keys))
