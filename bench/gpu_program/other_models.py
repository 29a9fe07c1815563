"""The cases for trees, the bootstrap and splines: each captures an eager call's main program."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

import jaxstat as js
from bench.gpu_program.compiler import Program, capture_first_program, capture_program
from jaxstat._core.execution import mapping, mesh
from jaxstat.spline import _solver


def capture_trees(num_rows: int, dim: int, num_trees: int = 100) -> Program:
    """The fits of a bag of full-depth regression trees."""
    x, y = _generate_regression_data(num_rows, dim)
    learner = js.learners.TreeRegressor()
    return _capture_batches(
        lambda: js.ensemble.bag(jax.random.key(0), learner, x, y, num_resamples=num_trees)
    )


def capture_bootstrap(num_rows: int, num_resamples: int = 9999) -> Program:
    """The replicates of a mean."""
    return _capture_replicates(jnp.mean, num_rows, num_resamples)


def capture_bootstrap_median(num_rows: int, num_resamples: int = 200) -> Program:
    """The replicates and the jackknife of a median."""
    return _capture_replicates(jnp.median, num_rows, num_resamples)


def capture_spline(num_rows: int, dim: int, num_basis: int = 20) -> Program:
    """The data pass of `spline.fit`."""
    x, y = _generate_regression_data(num_rows, dim)
    return capture_program(lambda: js.spline.fit(x, y, num_basis=num_basis), _solver, "reduce_data")


def capture_spline_solver(num_rows: int, dim: int, num_basis: int = 20) -> Program:
    """The selection of tau and the noise variance in `spline.fit`."""
    x, y = _generate_regression_data(num_rows, dim)
    return capture_program(
        lambda: js.spline.fit(x, y, num_basis=num_basis), _solver, "_fit_responses"
    )


def capture_spline_gibbs(num_rows: int, dim: int, num_chains: int = 1024) -> Program:
    """The sweeps of `spline.gibbs`."""
    x, y = _generate_regression_data(num_rows, dim)
    return capture_program(
        lambda: js.spline.gibbs(jax.random.key(0), x, y, num_chains=num_chains),
        mesh,
        "_run_donating",
    )


def _generate_regression_data(num_rows: int, dim: int) -> tuple[np.ndarray, np.ndarray]:
    generator = np.random.default_rng(0)
    x = generator.random((num_rows, dim), np.float32)
    y = np.sin(7 * x).sum(1) + 0.3 * generator.normal(size=num_rows)
    return x, y.astype(np.float32)


def _capture_replicates(
    statistic: Callable[[jax.Array], jax.Array], num_rows: int, num_resamples: int
) -> Program:
    x = np.random.default_rng(0).normal(size=num_rows).astype(np.float32)
    return _capture_batches(
        lambda: js.resample.bootstrap(jax.random.key(0), statistic, x, num_resamples=num_resamples)
    )


def _capture_batches(call: Callable[[], object]) -> Program:
    """Capture the program of `map_items`, which depends on whether the items fit one batch."""
    return capture_first_program(call, {"_map_task": mapping, "_run_donating": mesh})
