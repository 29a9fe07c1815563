"""The execution paths of an eager call, chunks and CPU threads, give the same results."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxstat as js
from jaxstat._core.execution import executor, loop, make_executor, map_items, thread_pool
from jaxstat._core.numerics import lapack
from jaxstat.mixture._data.dataset import Dataset
from tests import support
from tests.mixture.em_support import assert_parameters_close

RNG = np.random.default_rng(0)
X = RNG.normal(size=(33_001, 2)) + 3 * RNG.integers(2, size=(33_001, 1))
START = np.array([0.3, 0.7]), np.array([[0.5, 0], [2, 2]]), np.stack([np.eye(2)] * 2)


@pytest.fixture
def pool_sizes(monkeypatch):
    """Simulate three cores, and return a list of the size of each thread pool that is opened."""
    sizes, pool_class = [], thread_pool.ThreadPoolExecutor
    monkeypatch.setattr(executor, "count_cores", lambda: 3)
    monkeypatch.setattr(
        thread_pool, "ThreadPoolExecutor", lambda size: sizes.append(size) or pool_class(size)
    )
    monkeypatch.setattr(loop, "MIN_ROWS_PER_THREAD", 2**13)
    return sizes


@pytest.mark.usefixtures("x64")
def test_threaded_em_matches_float64_em_in_the_callers_precision(pool_sizes):
    fit = js.mixture.em(X, js.mixture.GaussianMixture(*START), max_steps=2, tolerance=0)
    assert pool_sizes == [3]
    expected = support.run_em_step(X, *support.run_em_step(X, *START))
    assert_parameters_close(fit.model, expected, rtol=1e-9)


def test_threaded_em_with_missing_values_and_weights_matches_one_thread(pool_sizes):
    rng = np.random.default_rng(1)
    x, weights = np.where(rng.random(X.shape) < 0.1, np.nan, X), rng.integers(3, size=len(X))
    start = js.mixture.GaussianMixture(*START)
    actual, expected = (
        js.mixture.em(x, start, sample_weight=weights, tolerance=1, memory_budget=memory_budget)
        for memory_budget in (None, 2**24)
    )
    assert pool_sizes == [3]
    assert actual.converged
    assert_allclose(actual.trace, expected.trace, rtol=1e-6)
    assert_allclose(actual.model.covariances, expected.model.covariances, atol=1e-5)


@pytest.mark.parametrize("tolerance", [None, 0])
def test_chunked_em_matches_a_single_program(monkeypatch, tolerance):
    def run_em():
        start = js.mixture.GaussianMixture(*START)
        return js.mixture.em(X[:500], start, max_steps=101, tolerance=tolerance)

    expected = run_em()
    monkeypatch.setattr(Dataset, "is_long_running", lambda *_: True)
    actual = run_em()
    assert int(actual.num_steps) == int(expected.num_steps)
    assert_allclose(actual.trace, expected.trace, rtol=1e-6)
    assert_parameters_close(actual.model, support.get_parameters(expected.model), atol=1e-5)


@pytest.mark.parametrize("num_items", [4, 23])
def test_threaded_map_keeps_the_order_of_items(pool_sizes, num_items):
    def task(index):
        return index, jnp.sort(index + jnp.arange(2**19))[:2]

    indices, rows = map_items(
        jax.tree_util.Partial(task), num_items, make_executor(), distribute=True
    )
    assert pool_sizes[0] > 1
    assert_array_equal(indices, np.arange(num_items))
    assert_array_equal(rows, np.arange(num_items)[:, None] + [[0, 1]])


@pytest.mark.parametrize(
    ("function", "num_threads"),
    [
        (lambda matrices: jax.pure_callback(lambda value: value, matrices, matrices), 1),
        (lambda matrices: jax.lax.map(jnp.linalg.inv, matrices[None]), 1),
        (jax.vmap(lapack.cholesky), 3),
    ],
    ids=["callback", "batched LAPACK", "sequential LAPACK"],
)
def test_thread_unsafe_program_uses_one_thread(pool_sizes, function, num_threads):
    with thread_pool.open_thread_pool(3, jax.jit(function), jnp.ones((2, 5, 5))):
        assert pool_sizes == [num_threads]
