"""Statistics, the conjugate update and the sweep."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.random import key
from numpy.testing import assert_allclose
from scipy import special

from jaxstat.mixture import GaussianMixture, Prior, statistics, sweep
from jaxstat.mixture._gaussian.conjugate import broadcast_prior
from jaxstat.mixture._gaussian.conversion import convert_covariance
from jaxstat.mixture._model.update import compute_log_prior
from tests import support
from tests.mixture.prior_sampling import PRIOR, sample_prior
from tests.support import COVARIANCE_TYPES, get_parameters


def assert_moments(actual, x, responsibilities, covariance, tolerance=1e-4):
    counts, means, scatter = support.compute_moments(x, responsibilities)
    scatter = scatter if covariance in ("full", "tied") else scatter * np.eye(x.shape[1])
    assert_allclose(actual.counts, counts, rtol=tolerance)
    assert_allclose(actual.means, means, atol=tolerance)
    assert_allclose(actual.sums, responsibilities.T @ x, atol=tolerance * counts.max())
    assert_allclose(actual.scatter, scatter, atol=tolerance * np.abs(scatter).max())


def test_counts_above_2_to_the_24_are_accurate():
    x = np.random.default_rng(0).normal(size=100_000)
    actual = statistics(GaussianMixture([1], [0], [1]), x, sample_weight=np.full(100_000, 1001))
    assert_allclose(actual.counts, 100_100_000, rtol=1e-6)


@pytest.mark.parametrize("covariance", COVARIANCE_TYPES)
@given(seed=st.integers(0, 2**31), factor=st.floats(0.1, 10))
def test_statistics_add_and_scale_across_batches_and_models(covariance, seed, factor):
    rng = np.random.default_rng(seed)
    mixtures = [support.make_random_mixture(rng, 2, 2, covariance) for _ in range(2)]
    batches = [support.draw_rows(rng, *mixture, 100) for mixture in mixtures]
    pairs = list(zip(mixtures, batches, strict=True))
    first, second = (statistics(GaussianMixture(*m), x, covariance=covariance) for m, x in pairs)
    responsibilities = [special.softmax(support.compute_log_joint(x, *m), 1) for m, x in pairs]
    actual = sum([np.float64(factor) * first, second * 2])
    assert_moments(
        actual,
        np.concatenate(batches),
        np.r_[factor * responsibilities[0], 2 * responsibilities[1]],
        covariance,
    )


def test_posterior_mode_matches_closed_form():
    rng = np.random.default_rng(0)
    mixture = support.make_random_mixture(rng, 3, 2)
    x = support.draw_rows(rng, *mixture, 100)
    counts, means, scatter = support.compute_moments(
        x, special.softmax(support.compute_log_joint(x, *mixture), 1)
    )
    alpha, mean, kappa, dof, scale = PRIOR
    n, offsets = counts[:, None], means - mean
    scale = scale + scatter + (kappa * n / (kappa + n) * offsets)[:, :, None] * offsets[:, None]
    mode = Prior(*PRIOR).update(statistics(GaussianMixture(*mixture), x)).mode()
    assert_allclose(mode.weights, (counts + alpha - 1) / (100 + 3 * (alpha - 1)), rtol=1e-5)
    assert_allclose(mode.means, (kappa * mean + n * means) / (kappa + n), atol=1e-5)
    assert_allclose(mode.covariances, scale / (dof + n + 4)[..., None], atol=1e-5)


@pytest.mark.parametrize("covariance", COVARIANCE_TYPES)
def test_log_density_matches_scipy_at_ten_million_rows(covariance):
    prior = 5e6, PRIOR[1], 5e6, 5e6, 5e6 * PRIOR[4]
    draw = [values[0] for values in sample_prior(np.random.default_rng(0), prior, covariance, 2)]
    model = convert_covariance(GaussianMixture(*draw), covariance)
    actual = jax.jit(compute_log_prior)(model, broadcast_prior(Prior(*prior), covariance, 2))
    assert abs(float(actual) - support.compute_log_prior(prior, *draw, covariance)) < 0.01


def test_sweeps_under_vague_prior_stay_finite_with_empty_components():
    prior, x = Prior(1e-3, 0, 1e-3, 0.002, 0.002), np.random.default_rng(0).normal(size=50)
    model = GaussianMixture(np.full(4, 0.25), [0, 50, 60, 70], np.ones(4))
    for step in range(50):
        model = sweep(key(step), model, x, prior)
        assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(model))
    weights, means, _ = get_parameters(model)
    assert abs(means[weights.argmax(), 0]) < 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((0, 0, 1, 3, 1), "concentration is 0.0, but must be positive"),
        ((1, [0, 0], 1, 3, np.eye(3)), r"shapes \(D,\) and \(D, D\)"),
        ((1, np.nan, 1, 3, 1), "mean is nan"),
        ((1, 0, [1, 2], 3, 1), "mean_precision must be one number"),
        ((1, [0, 0], 1, 3, [[1, 2], [2, 1]]), "scale must be positive definite"),
    ],
)
def test_invalid_prior_raises_specific_error(arguments, message):
    with pytest.raises(ValueError, match=message):
        Prior(*arguments)


def test_default_prior_is_equivariant_and_treats_weights_as_frequencies():
    x, weights = support.make_blobs(), np.random.default_rng(1).integers(4, size=500)
    num_rows, scales, shifts = weights.sum(), np.array([1e-6, 1e3]), np.array([1, 0])
    expected = Prior.from_data(np.repeat(x, weights, 0), 2, sample_weight=np.ones(num_rows))
    # Rows of weight zero give both calls the same shapes.
    padded_weights = np.pad(weights.astype(float), (0, num_rows - len(x)))
    transformed = np.resize(x, (num_rows, 2)) * scales + shifts
    actual = Prior.from_data(transformed, 2, sample_weight=padded_weights)
    assert_allclose((np.asarray(actual.mean) - shifts) / scales, expected.mean, rtol=1e-4)
    assert_allclose(np.asarray(actual.scale) / np.outer(scales, scales), expected.scale, atol=1e-3)
    assert_allclose(actual.mean_precision, expected.mean_precision, rtol=1e-3)
