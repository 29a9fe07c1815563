"""The bootstrap against SciPy's, and the sequential bootstrap against an incremental NumPy one."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import stats

import jaxstat as js
from bench.timing import Measurement, SkipReason, time_call

EVENT_LENGTH = 20


class Statistic(NamedTuple):
    jax_function: Callable[..., jax.Array]
    numpy_function: Callable[..., np.ndarray]


def _compute_correlation[T: (jax.Array, np.ndarray)](x: T, y: T, axis: int = -1) -> T:
    x, y = (array - array.mean(axis, keepdims=True) for array in (x, y))
    return (x * y).sum(axis) / ((x * x).sum(axis) * (y * y).sum(axis)) ** 0.5


STATISTICS = {
    "mean": Statistic(jnp.mean, np.mean),
    "median": Statistic(jnp.median, np.median),
    "correlation": Statistic(_compute_correlation, _compute_correlation),
}


def _make_sample(statistic: str, num_rows: int) -> tuple[np.ndarray, ...]:
    x, noise = np.random.default_rng(1).exponential(size=(2, num_rows)).astype(np.float32)
    return (x, x + noise) if statistic == "correlation" else (x,)


def measure_jaxstat(
    statistic: str, num_rows: int, num_resamples: int, method: str, *, use_jit: bool = False
) -> Measurement:
    def compute_interval(key: jax.Array, data: tuple[np.ndarray, ...]) -> tuple[jax.Array, ...]:
        rows, function = data if len(data) > 1 else data[0], STATISTICS[statistic].jax_function
        result = js.resample.bootstrap(key, function, rows, num_resamples=num_resamples)
        return result.interval(method=method)

    data, key = _make_sample(statistic, num_rows), jax.random.key(0)
    function = jax.jit(compute_interval) if use_jit else compute_interval
    interval, timing = time_call(lambda: function(key, data))
    return Measurement(timing, np.sqrt(num_rows) * np.array(interval), num_resamples)


def measure_scipy(statistic: str, num_rows: int, num_resamples: int, method: str) -> Measurement:
    """Use batches that fit the CPU cache, which is faster than SciPy's default of one batch."""
    run_bootstrap = functools.partial(
        stats.bootstrap,
        _make_sample(statistic, num_rows),
        STATISTICS[statistic].numpy_function,
        n_resamples=num_resamples,
        batch=max(2**17 // num_rows, 1),
        paired=statistic == "correlation",
        method=method,
        rng=0,
    )
    interval, timing = time_call(lambda: run_bootstrap().confidence_interval)
    return Measurement(timing, np.sqrt(num_rows) * np.array(interval), num_resamples)


def _make_events(num_events: int) -> tuple[np.ndarray, np.ndarray]:
    return np.arange(num_events), np.arange(num_events) + EVENT_LENGTH - 1


def measure_jaxstat_sequential(num_events: int) -> Measurement:
    scheme, key = js.resample.Sequential(*_make_events(num_events)), jax.random.key(0)
    counts, timing = time_call(lambda: scheme.weights(key, num_events))
    return Measurement(timing, np.mean(np.asarray(counts) > 0), num_events)


def measure_numpy_sequential(num_events: int) -> Measurement | SkipReason:
    """After each draw, update the uniqueness of only the events that overlap it."""
    if num_events > 10**4:
        return "skipped: its time is quadratic in the number of events"
    first, last = _make_events(num_events)
    window = np.full(EVENT_LENGTH, 1 / EVENT_LENGTH)

    def sample_counts() -> np.ndarray:
        rng, uniqueness = np.random.default_rng(0), np.ones(num_events)
        concurrency, counts = np.zeros(last.max() + 1), np.zeros(num_events)
        for uniform in rng.random(num_events):
            cumulative = uniqueness.cumsum()
            event = cumulative.searchsorted(uniform * cumulative[-1])
            counts[event] += 1
            concurrency[first[event] : last[event] + 1] += 1
            low, high = max(event - EVENT_LENGTH + 1, 0), min(event + EVENT_LENGTH, num_events)
            bar_uniqueness = 1 / (1 + concurrency[first[low] : last[high - 1] + 1])
            uniqueness[low:high] = np.convolve(bar_uniqueness, window, "valid")
        return counts

    counts, timing = time_call(sample_counts)
    return Measurement(timing, np.mean(counts > 0), num_events)
