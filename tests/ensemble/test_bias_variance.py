"""The bias-variance decomposition of simulated data."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.random import key
from numpy.testing import assert_allclose

from jaxstat.ensemble import Bagged, bias_variance
from jaxstat.learners import Linear
from tests.ensemble.nearest_neighbor import NearestNeighbor

NUM_ROWS = 60
X, Y = np.random.default_rng(0).uniform(-1, 1, (2, NUM_ROWS))


def compute_mean(x):
    return jnp.sin(3 * x)


def simulate_y(key, x):
    return compute_mean(x) + 0.5 * jax.random.normal(key, x.shape)


def simulate_x(key):
    return jax.random.uniform(key, (NUM_ROWS,), minval=-1)


def decompose(x=X, y=simulate_y, truth=compute_mean, learner=None, **options):
    return jax.device_get(bias_variance(key(0), learner or Linear(), x, y, truth=truth, **options))


def test_linear_model_decomposition_follows_from_its_hat_matrix():
    design, num_repeats = np.c_[np.ones(NUM_ROWS), X], 4000
    hat_matrix, mean = design @ np.linalg.pinv(design), np.sin(3 * X)
    result, rtol = decompose(num_repeats=num_repeats), 4 * np.sqrt(2 / num_repeats)
    assert_allclose(result.variance, 0.25 * hat_matrix.diagonal(), rtol=rtol)
    assert_allclose(result.noise, 0.25, rtol=rtol)
    expected_bias = np.abs(hat_matrix @ mean - mean)
    assert_allclose(result.bias_squared**0.5, expected_bias, atol=4 * 0.15 / num_repeats**0.5)
    assert_allclose(result.bias_squared + result.variance + result.noise, result.error, rtol=rtol)


@pytest.mark.parametrize(
    ("learner", "lower", "upper"), [(NearestNeighbor(), 0, 0.6), (Linear(), 0.92, 1.08)], ids=repr
)
def test_bagging_reduces_the_variance_of_an_unstable_learner_only(learner, lower, upper):
    options = {"at": np.linspace(-0.9, 0.9, 30), "num_repeats": 300}
    single = decompose(simulate_x, learner=learner, **options)
    bagged = decompose(simulate_x, learner=Bagged(learner, num_resamples=50), **options)
    assert lower < bagged.variance.mean() / single.variance.mean() < upper


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"truth": None}, "requires truth"),
        ({"y": Y}, "to be a simulator"),
        ({"truth": np.sin}, "cannot trace"),
        ({"x": X + 1.7e9}, "float32"),
        ({"x": 1e9 * np.c_[X, X] + np.c_[X, Y]}, "float32, which cannot resolve"),
    ],
)
def test_invalid_input_raises(options, message):
    with pytest.raises(ValueError, match=message):
        decompose(**options)
