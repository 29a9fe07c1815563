"""How time and memory grow with the problem, and the overhead of chunks and progress reports."""

import contextlib
import io
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import psutil

import jaxstat as js
from bench.synthetic_data import make_clusters
from bench.timing import Measurement, Timing, time_call
from jaxstat._core.execution import scheduler


def _time_gibbs(num_rows: int, num_chains: int) -> Timing:
    x, _ = make_clusters(num_rows, 2, 4)
    options = {"num_chains": num_chains, "num_warmup": 100, "num_draws": 100}
    _, timing = time_call(lambda: js.mixture.gibbs(jax.random.key(0), x, 4, **options))
    return timing


def _time_em(num_rows: int) -> Timing:
    x, parameters = make_clusters(num_rows, 2, 4)
    start = js.mixture.GaussianMixture(*parameters)
    _, timing = time_call(lambda: js.mixture.em(x, start, max_steps=20, tolerance=0))
    return timing


def _time_spline(num_rows: int) -> Timing:
    x = np.random.default_rng(0).random(num_rows, np.float32)
    y = np.sin(6 * x) + np.random.default_rng(1).standard_normal(num_rows, np.float32)
    _, timing = time_call(lambda: js.spline.fit(x, y))
    return timing


def _time_bootstrap(num_resamples: int) -> Timing:
    x = np.random.default_rng(0).normal(size=10**5)
    _, timing = time_call(
        lambda: js.resample.bootstrap(jax.random.key(0), jnp.mean, x, num_resamples=num_resamples)
    )
    return timing


SCALING_TASKS: dict[str, Callable[[int], Timing]] = {
    "rows of EM, from 10^6": lambda factor: _time_em(10**6 * factor),
    "rows of a spline fit, from 10^6": lambda factor: _time_spline(10**6 * factor),
    "rows of Gibbs, from 10^4": lambda factor: _time_gibbs(10**4 * factor, 32),
    "chains on 1,000 rows, from 256": lambda factor: _time_gibbs(1000, 256 * factor),
    "resamples of 10^5 rows, from 1,000": lambda factor: _time_bootstrap(1000 * factor),
}


def measure_scaling(task: str, *, factor: int) -> Measurement:
    return Measurement(SCALING_TASKS[task](factor), work_units=factor)


@contextlib.contextmanager
def _sample_private_memory() -> Iterator[list[int]]:
    """Record the process's resident bytes every 20 ms, excluding file-backed pages."""
    samples, process, stop_event = [], psutil.Process(), threading.Event()

    def record_samples() -> None:
        while not stop_event.wait(0.02):
            memory = process.memory_info()
            samples.append(memory.rss - getattr(memory, "shared", 0))

    thread = threading.Thread(target=record_samples)
    thread.start()
    try:
        yield samples
    finally:
        stop_event.set()
        thread.join()


def measure_large_input(call_name: str, num_rows: int, *, is_in_memory: bool) -> Measurement:
    block, parameters = make_clusters(10**6, 2, 4)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "x"
        with path.open("wb") as file:
            for seed in range(num_rows // len(block)):
                noise = np.random.default_rng(seed).standard_normal(block.shape, np.float32)
                (block + noise / 10).tofile(file)
        x = np.memmap(path, np.float32, "r").reshape(-1, 2)
        x = np.array(x) if is_in_memory else x
        start = js.mixture.GaussianMixture(*parameters)
        calls = {
            "em": lambda: js.mixture.em(x, start).model.means,
            "fit": lambda: js.mixture.fit(jax.random.key(0), x, 4).model.means,
            "spline.fit": lambda: js.spline.fit(*x.T).predict(parameters.means[:, 0]),
        }
        with _sample_private_memory() as memory_samples:
            output, timing = time_call(calls[call_name], min_repeats=0)
    return Measurement(timing._replace(peak_bytes=max(memory_samples)), output, num_rows)


def measure_many_chains(num_chains: int, **options: int) -> Measurement:
    x = js.datasets.galaxies()

    def estimate_weights() -> np.ndarray:
        posterior = js.mixture.gibbs(
            jax.random.key(0), x, 3, num_chains=num_chains, num_warmup=300, **options
        )
        return posterior.summary("weights")["mean"]

    weights, timing = time_call(estimate_weights, min_repeats=0)
    return Measurement(timing, weights, num_chains * 400)


class _FakeTerminal(io.StringIO):
    def isatty(self) -> bool:
        return True


def measure_progress(*, has_chunks: bool = True, has_checkpoint: bool = False) -> Measurement:
    x, _ = make_clusters(10**4, 1, 4)
    sys.stderr = _FakeTerminal() if has_chunks else io.StringIO()
    if not has_chunks:
        scheduler.TARGET_CHUNK_SECONDS = scheduler.MAX_GROWTH_FACTOR = 10**6

    def estimate_means() -> jax.Array:
        with tempfile.TemporaryDirectory() as directory:
            options = {"num_draws": 4000, "checkpoint": directory if has_checkpoint else None}
            return js.mixture.gibbs(jax.random.key(0), x, 4, **options).draws.means.mean((0, 1))

    means, timing = time_call(estimate_means)
    return Measurement(timing, means)


def measure_chunk_overhead() -> Measurement:
    """Run one step of a trivial kernel per chunk, so that only the overhead remains."""
    scheduler.TARGET_CHUNK_SECONDS = scheduler.PROGRESS_DELAY_SECONDS = 0
    sys.stderr = _FakeTerminal()

    def kernel(key: jax.Array, state: jax.Array, data: None) -> jax.Array:
        return jax.random.normal(key)

    _, timing = time_call(lambda: js.mcmc.run(jax.random.key(0), kernel, 0.0, num_warmup=0))
    return Measurement(timing, work_units=1000)


def measure_import() -> Measurement:
    script = "import jax, timeit; print(timeit.timeit('import jaxstat', number=1))"
    first_seconds, *warm_times = (
        float(subprocess.check_output([sys.executable, "-c", script])) for _ in range(4)
    )
    return Measurement(Timing(first_seconds, min(warm_times), None))
