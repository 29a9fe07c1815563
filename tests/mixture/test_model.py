import dataclasses

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.random import key
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

from jaxstat.mixture import GaussianMixture, Prior
from jaxstat.mixture._gaussian.conversion import convert_covariance
from tests import support
from tests.support import COVARIANCE_TYPES, get_parameters

MODEL = GaussianMixture([0.5, 0.5], [[0, 0], [5, 5]], [np.eye(2)] * 2)


@pytest.mark.parametrize("covariance", COVARIANCE_TYPES)
@given(seed=st.integers(0, 2**31), dim=st.sampled_from([1, 6]))
def test_densities_match_scipy(covariance, seed, dim):
    rng = np.random.default_rng(seed)
    mixture = support.make_random_mixture(rng, 3, dim, covariance)
    model, x = (
        convert_covariance(GaussianMixture(*mixture), covariance),
        3 * rng.normal(size=(20, dim)),
    )
    log_joint = support.compute_log_joint(x, *mixture)
    assert_allclose(model.log_prob(x), special.logsumexp(log_joint, 1), rtol=1e-4)
    assert_allclose(model.responsibilities(x), special.softmax(log_joint, 1), atol=1e-4)
    assert_array_equal(model.predict(x), log_joint.argmax(1))
    for actual, expected in zip(get_parameters(model), mixture, strict=True):
        assert_allclose(actual, expected, atol=1e-5)


def test_batch_of_models_evaluates_many_rows_in_blocks():
    rng = np.random.default_rng(0)
    mixtures = [support.make_random_mixture(rng, 3, 2) for _ in range(6)]
    batch = GaussianMixture(
        *(np.reshape(values, (2, 3, *values[0].shape)) for values in zip(*mixtures, strict=True))
    )
    x = rng.normal(size=(40_001, 2))
    log_joint = support.compute_log_joint(x, *mixtures[5])
    assert_allclose(batch.log_prob(x)[1, 2], special.logsumexp(log_joint, 1), rtol=1e-5)
    assert_allclose(batch.responsibilities(x)[1, 2], special.softmax(log_joint, 1), atol=1e-5)
    assert batch.sample(key(0), 7).shape == (2, 3, 7, 2)


@pytest.mark.parametrize("covariance", COVARIANCE_TYPES)
@pytest.mark.parametrize("dim", [2, 6])
def test_samples_follow_the_density(dim, covariance):
    rng = np.random.default_rng(0)
    weights, means, covariances = support.make_random_mixture(rng, 3, dim, covariance)
    model = convert_covariance(GaussianMixture(weights, means, covariances), covariance)
    rows = np.asarray(model.sample(key(0), 20_000))
    for axis in np.eye(dim)[0], (-2) ** np.arange(dim):
        marginal = stats.norm(means @ axis, np.sqrt(axis @ covariances @ axis))
        assert (
            stats.kstest(rows @ axis, lambda t, m=marginal: m.cdf(t[:, None]) @ weights).pvalue
            > 1e-3
        )


def test_samples_with_large_mean_have_unit_variance():
    rows = GaussianMixture([1], [1.7e9], [1]).sample(key(0), 5000)
    assert stats.kstest(rows[:, 0] - 1.7e9, "norm").pvalue > 1e-3


def test_zero_weight_component_has_no_responsibility_or_samples():
    model = GaussianMixture([1, 0], [0, 100], [1, 1])
    assert_array_equal(model.responsibilities([100.0]), [[1, 0]])
    assert model.sample(key(0), 1000).max() < 10


def test_log_prob_is_differentiable_in_constructor_arguments():
    def compute_log_likelihood(mean):
        return GaussianMixture([1.0], [mean], [4.0]).log_prob([1.0, 5.0]).sum()

    assert_allclose(jax.jit(jax.grad(compute_log_likelihood))(0.0), 6 / 4, rtol=1e-6)


def test_models_and_priors_are_frozen_dataclasses_with_short_reprs():
    with pytest.raises(dataclasses.FrozenInstanceError):
        MODEL.cholesky_factors = None
    shifted = dataclasses.replace(MODEL, means=[[1, 1], [2, 2]])
    assert_array_equal(shifted.means, [[1, 1], [2, 2]])
    assert_array_equal(shifted.covariances, MODEL.covariances)
    prior = dataclasses.replace(Prior(1, 0, 1, 3, 2), dof=7)
    assert (
        repr(prior) == "Prior(concentration=1., mean=[0.], mean_precision=1., dof=7., scale=[[2.]])"
    )
    assert "weights=[0.5 0.5]" in repr(MODEL)
    assert "GaussianMixture" in repr(jax.tree.map(lambda leaf: "text", MODEL))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: MODEL.log_prob(np.zeros((2, 9))), r"shape \(2, 9\).*Transpose"),
        (lambda: MODEL.predict([1, 2]), r"one row as \(1, D\)"),
        (lambda: MODEL.predict([[1, np.inf]]), r"x\[0, 1\] is inf"),
        (lambda: MODEL.sample(key(0), 10**12), "GiB"),
        (lambda: GaussianMixture([0.5, 0.2], [0, 1], [1, 1]), "sum of weights is 0.7"),
        (lambda: GaussianMixture([1.5, -0.5], [0, 1], [1, 1]), r"weights\[1\] is -0.5"),
        (lambda: GaussianMixture([0.5, 0.5], [0, 1], [1, 0]), r"covariances\[1\] must be positive"),
        (lambda: GaussianMixture([1], [[0, 0]], [[[1, 0.5], [0, 1]]]), "transposed"),
        (lambda: GaussianMixture([1], [[0, 0]], np.eye(2)), "must have shapes"),
        (lambda: GaussianMixture(1, 0, 1), "must have shapes"),
    ],
)
def test_invalid_input_raises_specific_error(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_large_batch_of_models_matches_scipy():
    rng = np.random.default_rng(0)
    weights, means, covariances = support.make_random_mixture(rng, 3, 5)
    shifts, x = rng.normal(size=(1001, 1, 5)), rng.normal(size=(301, 5))
    batch = GaussianMixture(
        np.tile(weights, (1001, 1)), means + shifts, np.tile(covariances, (1001, 1, 1, 1))
    )
    actual = batch.log_prob(x)
    for index in (0, 500, 1000):
        log_joint = support.compute_log_joint(x, weights, means + shifts[index], covariances)
        assert_allclose(actual[index], special.logsumexp(log_joint, 1), rtol=1e-4)


def test_sample_frequencies_match_weights_of_20000_components():
    weights = np.arange(20_000) % 4 / 30_000
    model = GaussianMixture(weights, np.arange(20_000) % 4, np.full(20_000, 1e-4))
    labels = np.round(np.asarray(model.sample(key(0), 100_000))[:, 0]).astype(int)
    support.assert_frequencies(labels[:, None], {(label,): label / 6 for label in range(4)})
