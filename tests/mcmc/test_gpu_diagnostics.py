"""The GPU forms of sorts, ranks and the summary, executed on the CPU."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from bench.gpu_program.compiler import simulate_gpu
from jaxstat._core.execution import make_executor
from jaxstat._core.numerics import sorting
from jaxstat.mcmc._summary import summarize_draws


def test_sorts_and_ranks_match_scipy_in_batches_and_sequentially():
    values = np.random.default_rng(0).normal(size=(3, 4, 25)).astype(np.float32)
    values[1] = values[1].round()
    values[1, 0, :4] = -np.inf, np.inf, 0.0, -0.0
    values[2] = 1
    flat = values.reshape(3, -1)
    for min_length in 1, sorting.MIN_SEQUENTIAL_LENGTH:
        with simulate_gpu(), mock.patch.object(sorting, "MIN_SEQUENTIAL_LENGTH", min_length):
            program = jax.jit(
                jax.vmap(lambda array: (sorting.sort(array), *sorting.sort_and_rank(array)))
            )
            *sorted_arrays, ranks = program(values)
        assert_array_equal(sorted_arrays, [np.sort(flat)] * 2)
        assert_array_equal(ranks.reshape(3, -1), 2 * stats.rankdata(flat, axis=1))


def test_summary_on_the_device_matches_numpy():
    rng = np.random.default_rng(0)
    variables = {
        "scalar": jnp.asarray(rng.normal(3, 1e3, (4, 51))),
        "vector": jnp.asarray(rng.exponential(size=(4, 51, 2)) + np.arange(4)[:, None, None]),
    }
    expected = summarize_draws(variables, None, 2, make_executor())
    with simulate_gpu(), mock.patch.object(np, "stack", None):
        actual = summarize_draws(variables, None, 2, make_executor())
    assert actual.rows == expected.rows
    for name in expected.columns:
        assert_allclose(actual[name], expected[name], rtol=1e-4)
