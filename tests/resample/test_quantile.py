import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from jaxstat import resample as rs

LEVELS = np.array([0, 0.1, 0.5, 0.77, 1])


@given(st.integers(0, 2**16), st.sampled_from([1, 7, 1000]))
def test_integer_weights_repeat_rows_and_zero_weight_rows_are_ignored(seed, num_rows):
    rng = np.random.default_rng(seed)
    x, weights = rng.normal(size=(num_rows, 2)).round(1), rng.poisson(rng.uniform(0.1, 3), num_rows)
    weights[0] += 1
    expected = np.quantile(x.repeat(weights, 0), LEVELS, axis=0)
    x[weights == 0] = rng.choice([np.nan, np.inf, -1e30], 2)
    assert_allclose(rs.quantile(x, LEVELS, weights), expected, atol=2e-5)


def test_small_weights_infinities_nan_and_timestamps():
    x = np.array([4.0, 1, 3, 2])
    assert float(rs.median(x)) == float(rs.median(x, np.full(4, 0.25))) == 2.5
    assert float(rs.median(x, [1e-3, 1e-3, 1, 1e-3])) == 3
    assert_array_equal(rs.quantile([1, 2, np.inf], [0.5, 0.75, 1]), [2, np.inf, np.inf])
    assert np.isnan(rs.median([1, 2, 3, np.nan]))
    times = 1.7e9 + np.random.default_rng(0).normal(size=100)
    assert_allclose(rs.quantile(times, LEVELS), np.quantile(times, LEVELS), rtol=0, atol=1e-5)
    assert_array_equal(jax.jit(jax.grad(rs.median))(x), [0, 0, 0.5, 0.5])
    with pytest.raises(ValueError, match="q is 50"):
        rs.quantile(x, 50)
