"""The same tasks at increasing sizes on each platform, and in float64 on the CPU."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxstat as js
from bench.synthetic_data import make_clusters, make_friedman_data, make_sine_data
from bench.timing import Measurement, Timing, time_call

type TimedCall = Callable[[], jax.Array]


class Task(NamedTuple):
    make_call: Callable[[int], TimedCall]
    sizes: tuple[int, ...]
    tolerance: float
    """The allowed difference from the float64 output, whose random numbers may differ."""


def _make_em_call(num_rows: int) -> TimedCall:
    x, parameters = make_clusters(num_rows, 5, 4)
    start = js.mixture.GaussianMixture(*parameters)
    return lambda: js.mixture.em(x, start, max_steps=20, tolerance=0).model.means


def _make_gibbs_call(num_chains: int) -> TimedCall:
    x, parameters = make_clusters(1000, 2, 3)
    options = {
        "start": js.mixture.GaussianMixture(*parameters),
        "prior": js.mixture.Prior(1, np.zeros(2), 0.01, 6, 1),
        "num_chains": num_chains,
        "num_warmup": 50,
        "num_draws": 200,
    }
    return lambda: js.mixture.gibbs(jax.random.key(0), x, 3, **options).draws.means.mean((0, 1))


def _make_spline_call(num_rows: int) -> TimedCall:
    x, y = make_sine_data(num_rows, 1)
    return lambda: js.spline.fit(x, y).predict(x[:100])


def _make_bootstrap_call(num_rows: int) -> TimedCall:
    x = np.random.default_rng(0).exponential(size=num_rows)
    return lambda: jnp.log(js.resample.bootstrap(jax.random.key(0), jnp.mean, x).standard_error)


def _make_forest_call(num_rows: int) -> TimedCall:
    x, y = make_friedman_data(num_rows, 7, seed=0)
    test_x, test_y = make_friedman_data(1000, 7, seed=1)

    def compute_log_error() -> jax.Array:
        bag = js.ensemble.bag(jax.random.key(0), js.learners.TreeRegressor(), x, y)
        return jnp.log(jnp.mean((bag.predict(test_x) - test_y) ** 2))

    return compute_log_error


TASKS = {
    "20 EM steps, by rows": Task(_make_em_call, (10**3, 10**4, 10**5, 10**6, 10**7), 1e-4),
    "250 Gibbs sweeps of 1,000 rows, by chains": Task(_make_gibbs_call, (4, 16, 256, 4096), 0.03),
    "A spline fit, by rows": Task(_make_spline_call, (10**3, 10**5, 10**6, 10**7), 1e-3),
    "2,000 resamples of a mean, by rows": Task(
        _make_bootstrap_call, (10**2, 10**3, 10**4, 10**5), 0.08
    ),
    "100 trees, by rows": Task(_make_forest_call, (10**2, 10**3, 10**4), 0.05),
}


def measure_jaxstat(task: str, size: int) -> Measurement:
    output, timing = time_call(TASKS[task].make_call(size))
    return Measurement(timing, output)


def compute_float64_output(task: str, size: int) -> Measurement:
    """Return the reference output, without timing it."""
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_x64", True)
    return Measurement(Timing(None, None, None), TASKS[task].make_call(size)())
