import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from jaxstat._core.numerics.sorting import compute_doubled_ranks, compute_quantiles

LEVELS = np.float32([0, 0.025, 0.5, 0.9, 1])
TRANSFORMS = st.sampled_from(
    [np.positive, np.round, lambda x: np.sinh(20 * x.clip(-4, 4)), np.sign]
)
compute_jitted_quantiles = jax.jit(compute_quantiles)


@given(seed=st.integers(0, 2**31), num_rows=st.sampled_from([1, 2, 41]), transform=TRANSFORMS)
def test_quantiles_match_numpy(seed, num_rows, transform):
    values = transform(np.random.default_rng(seed).normal(size=(num_rows, 5))).astype(np.float32)
    expected = np.quantile(values.astype(float), LEVELS, 0)
    assert_allclose(compute_jitted_quantiles(values, LEVELS), expected, rtol=1e-4, atol=1e-6)


def test_infinities_and_nan_affect_only_their_columns():
    values = np.float32([[1, 1, 1], [2, np.inf, np.nan], [3, 3, 3], [4, -np.inf, 4], [5, 5, 5]])
    actual = compute_jitted_quantiles(values, np.float32([0, 0.5, 0.875]))
    assert_array_equal(actual.T, [[1, 3, 4.5], [-np.inf, 3, np.inf], [np.nan] * 3])


def test_quantiles_have_the_gradient_of_a_sort(x64):
    values = jnp.asarray(np.random.default_rng(0).normal(size=(41, 3)))
    levels = jnp.array([0.033, 0.71])
    actual = jax.grad(lambda *arguments: compute_quantiles(*arguments).sum(), (0, 1))(
        values, levels
    )
    expected = jax.grad(lambda *arguments: jnp.quantile(*arguments, 0).sum(), (0, 1))(
        values, levels
    )
    jax.tree.map(assert_allclose, actual, expected)


@pytest.mark.parametrize("compute_ranks", [compute_doubled_ranks, jax.jit(compute_doubled_ranks)])
@given(seed=st.integers(0, 2**31), transform=TRANSFORMS)
def test_ranks_average_ties_in_numpy_and_jax(compute_ranks, seed, transform):
    values = transform(np.random.default_rng(seed).normal(size=(4, 9))).astype(np.float32)
    assert_array_equal(compute_ranks(values).ravel(), 2 * stats.rankdata(values, axis=None))
