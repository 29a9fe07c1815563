"""The conjugate families against closed forms and SciPy's distributions."""

import dataclasses
import pickle

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.random import key
from numpy.testing import assert_allclose
from scipy import interpolate, special, stats

import jaxstat as js
from jaxstat.conjugate import (
    BetaBernoulli,
    DirichletCategorical,
    LinearRegression,
    NormalInverseWishart,
)

NUM_ROWS = 12
SCALE = np.array([[2.0, 0.5], [0.5, 1.0]])
PRIORS = {
    "Bernoulli": lambda: BetaBernoulli(0.5, 2),
    "categorical": lambda: DirichletCategorical([1, 2, 0.1]),
    "normal": lambda: NormalInverseWishart([1, 2], 0.3, 3, SCALE),
    "known noise": lambda: LinearRegression([1, -1], SCALE, noise_variance=0.5),
    "unknown noise": lambda: LinearRegression([1, -1], SCALE, dof=3, scale=2),
}
X, Y = js.datasets.motorcycle()


def make_data(family, seed=0):
    rng = np.random.default_rng(seed)
    if family in ("Bernoulli", "categorical"):
        return rng.integers(2 if family == "Bernoulli" else 3, size=NUM_ROWS)
    x = rng.normal(size=(NUM_ROWS, 2))
    return x if family == "normal" else (x, rng.normal(size=NUM_ROWS))


def take_rows(data, indices):
    return jax.tree.map(lambda array: array[indices], data)


def make_spline_design(upper):
    """Return a basis of 9 cubic functions from 0 to `upper`, and its values at `X`."""
    knots = upper * np.arange(-3, 10) / 6
    return js.spline.BSpline(knots), interpolate.BSpline(knots, np.eye(9), 3)(X)


def test_beta_bernoulli_after_five_successes():
    uniform = BetaBernoulli(1, 1)
    posterior = uniform.update([True] * 5)
    assert (float(posterior.a), float(posterior.b)) == (6, 1)
    assert_allclose(np.exp(posterior.log_predictive(1)), 6 / 7, rtol=1e-6)
    assert_allclose(np.exp(uniform.log_evidence([1] * 5)), 1 / 6, rtol=1e-5)
    samples = np.asarray(posterior.sample(key(0), 10_000))
    assert stats.kstest(samples, stats.beta(6, 1).cdf).pvalue > 1e-3


@pytest.mark.parametrize(("probability", "likelihood"), [(0.7, 0.168), (0.5, 0.031)])
def test_evidence_of_a_concentrated_beta_prior_is_the_likelihood(probability, likelihood):
    prior = BetaBernoulli(1e7 * probability, 1e7 * (1 - probability))
    assert_allclose(np.exp(prior.log_evidence([1] * 5)), likelihood, atol=5e-4)


@pytest.mark.parametrize("strength", [1e6, 1e8])
def test_evidence_of_a_concentrated_normal_prior_is_the_likelihood(strength):
    x = np.random.default_rng(0).normal(size=(50, 2))
    prior = NormalInverseWishart([0, 0], strength, strength, strength)
    assert_allclose(prior.log_evidence(x), stats.norm.logpdf(x).sum(), atol=1e-3)


def test_evidence_of_counts_is_a_ratio_of_beta_functions():
    def compute_log_beta(concentration):
        return special.gammaln(concentration).sum() - special.gammaln(concentration.sum())

    concentration, counts = np.array([1, 2, 0.1]), np.array([3e6, 0, 17])
    expected = compute_log_beta(concentration + counts) - compute_log_beta(concentration)
    actual = DirichletCategorical(concentration).log_evidence([0, 1, 2], sample_weight=counts)
    assert_allclose(actual, expected, rtol=1e-4)


@pytest.mark.parametrize("family", PRIORS)
@given(seed=st.integers(0, 2**31))
def test_updates_compose_and_evidence_obeys_the_chain_rule(family, seed):
    prior, data, indices = PRIORS[family](), make_data(family, seed), np.arange(NUM_ROWS)
    partial = pickle.loads(pickle.dumps(prior.update(data, sample_weight=1.0 * (indices < 5))))
    sequential = partial.update(data, sample_weight=1.0 * (indices >= 5))
    expected = prior.update(data).log_predictive(data)
    assert_allclose(sequential.log_predictive(data), expected, atol=2e-5)

    all_but_last = 1.0 * (indices < NUM_ROWS - 1)
    log_predictive = prior.update(data, sample_weight=all_but_last).log_predictive(data)
    log_evidence = float(prior.log_evidence(data, sample_weight=all_but_last))
    expected = log_evidence + np.asarray(log_predictive)[-1]
    assert_allclose(prior.log_evidence(data), expected, atol=1e-4)


@pytest.mark.parametrize("family", PRIORS)
def test_weights_are_frequencies_eagerly_and_under_jit(family):
    prior, data, counts = PRIORS[family](), make_data(family), np.arange(NUM_ROWS) % 3
    expected = prior.log_evidence(take_rows(data, np.repeat(np.arange(NUM_ROWS), counts)))
    masked_data = jax.tree.map(lambda array: np.where(counts > 0, array.T, np.nan).T, data)

    def compute_log_evidence(weights, prior, data):
        return prior.log_evidence(data, sample_weight=weights)

    weights = counts.astype(float)
    value, gradient = jax.jit(jax.value_and_grad(compute_log_evidence))(weights, prior, masked_data)
    assert_allclose(compute_log_evidence(weights, prior, masked_data), expected, rtol=1e-5)
    assert_allclose(value, expected, rtol=1e-5)
    assert np.isfinite(np.asarray(gradient)).all()
    assert_allclose(compute_log_evidence(0 * weights, prior, data), 0, atol=1e-5)
    assert type(prior).__name__ in repr(prior.update(data))


@pytest.mark.parametrize("family", PRIORS)
def test_batch_from_vmap_has_readable_attributes_and_methods_that_raise(family):
    prior, data = PRIORS[family](), make_data(family)
    weights = np.random.default_rng(1).random((3, NUM_ROWS))
    batch = jax.jit(jax.vmap(lambda row: prior.update(data, sample_weight=row)))(weights)
    expected = prior.update(data, sample_weight=weights[2])
    for name in ("a", "concentration", "mean", "covariance", "scale"):
        if getattr(expected, name, None) is not None:
            assert_allclose(np.asarray(getattr(batch, name))[2], getattr(expected, name), rtol=1e-4)
    for call in (lambda: batch.log_predictive(data), lambda: batch.sample(key(0), 2)):
        with pytest.raises(ValueError, match="is a batch of"):
            call()


@pytest.mark.parametrize("offset", [0, 1.7e9])
def test_normal_inverse_wishart_matches_the_closed_form(offset):
    x = np.random.default_rng(0).normal(size=(5000, 2)) @ [[1, 1], [0, 1e-3]]
    prior = NormalInverseWishart(offset + np.array([1.0, 1]), 0.3, 3, 1e-6 * SCALE)
    posterior, shift = prior.update(offset + x), x.mean(0) - 1
    mean = (0.3 + x.sum(0)) / 5000.3
    scale = 1e-6 * SCALE + 4999 * np.cov(x.T) + 0.3 * 5000 / 5000.3 * np.outer(shift, shift)
    assert_allclose(np.asarray(posterior.mean) - offset, mean, atol=1e-6)
    assert_allclose(np.linalg.eigvalsh(posterior.scale), np.linalg.eigvalsh(scale), rtol=1e-3)
    predictive = stats.multivariate_t(mean, scale * (1 + 1 / 5000.3) / 5002, df=5002)
    new_x = x[:NUM_ROWS]
    assert_allclose(posterior.log_predictive(offset + new_x), predictive.logpdf(new_x), atol=3e-3)


def test_normal_inverse_wishart_samples_have_the_exact_marginals():
    distribution = dataclasses.replace(PRIORS["normal"](), dof=5)
    means, covariances = map(np.asarray, distribution.sample(key(0), 20_000))
    assert stats.kstest(covariances[:, 1, 1], stats.invgamma(4 / 2, scale=1 / 2).cdf).pvalue > 1e-3
    assert stats.kstest(means[:, 0], stats.t(4, 1, np.sqrt(2 / 4 / 0.3)).cdf).pvalue > 1e-3


@pytest.mark.parametrize("family", ["known noise", "unknown noise"])
def test_regression_matches_the_closed_form(family):
    prior, (x, y) = PRIORS[family](), make_data(family)
    noise_variance, prior_curve = 0.5 if family == "known noise" else 1, x @ [1, -1]
    covariance = np.linalg.inv(np.linalg.inv(SCALE) + x.T @ x / noise_variance)
    mean = covariance @ (np.linalg.solve(SCALE, [1, -1]) + x.T @ y / noise_variance)
    posterior = prior.update(x, y)
    assert_allclose(posterior.mean, mean, rtol=1e-6)
    assert_allclose(posterior.covariance, covariance, rtol=1e-6)

    y_covariance = x @ SCALE @ x.T + noise_variance * np.eye(NUM_ROWS)
    coefficients, variances = map(np.asarray, posterior.sample(key(0), 20_000))
    if family == "known noise":
        y_marginal = stats.multivariate_normal(prior_curve, y_covariance)
        slope_marginal = stats.norm(mean[1], np.sqrt(covariance[1, 1]))
    else:
        y_marginal = stats.multivariate_t(prior_curve, 2 / 3 * y_covariance, df=3)
        scale = 2 + (y - prior_curve) @ np.linalg.solve(y_covariance, y - prior_curve)
        slope_marginal = stats.t(15, mean[1], np.sqrt(covariance[1, 1] * scale / 15))
        assert stats.kstest(variances, stats.invgamma(15 / 2, scale=scale / 2).cdf).pvalue > 1e-3
    assert_allclose(prior.log_evidence(x, y), y_marginal.logpdf(y), rtol=1e-6)
    assert stats.kstest(coefficients[:, 1], slope_marginal.cdf).pvalue > 1e-3


def test_regression_on_timestamps_is_accurate():
    rng = np.random.default_rng(0)
    seconds = rng.uniform(0, 3600, 200)
    x, y = np.c_[np.ones(200), 1.7e9 + seconds], 1e6 + 0.01 * seconds + rng.normal(size=200)
    prior = LinearRegression([0, 0], np.diag([1e24, 1e6]), noise_variance=1)
    posterior = prior.update(x[:100], y[:100]).update(x[100:], y[100:])
    expected = np.polyval(np.polyfit(seconds, y - 1e6, 1), seconds)
    assert_allclose(x @ posterior.mean - 1e6, expected, atol=1e-3)


def test_blocked_regression_update_matches_least_squares():
    rng, num_rows = np.random.default_rng(0), 20_011
    x = np.c_[np.ones(num_rows), 1e6 + rng.normal(size=num_rows)]
    weights = rng.integers(3, size=num_rows)
    y = 2 * x[:, 1] + rng.normal(size=num_rows)
    posterior = LinearRegression([0, 0], 1, dof=2, scale=1).update(x, y, sample_weight=weights)
    design, target = np.r_[np.eye(2), np.repeat(x, weights, 0)], np.r_[0, 0, np.repeat(y, weights)]
    mean, (residual_sum_of_squares,), *_ = np.linalg.lstsq(design, target)
    assert_allclose(posterior.mean, mean, rtol=1e-6, atol=1e-6)
    assert_allclose(posterior.scale, 1 + residual_sum_of_squares, rtol=1e-5)


def test_regression_accepts_spline_statistics():
    (basis, design), is_even = make_spline_design(60), np.arange(len(X)) % 2 == 0
    statistics = sum(
        js.spline.statistics(basis, X, Y, sample_weight=1.0 * mask) for mask in (is_even, ~is_even)
    )
    prior = LinearRegression(np.zeros(9), 1000, noise_variance=900)
    mean = np.linalg.solve(design.T @ design + 0.9 * np.eye(9), design.T @ Y)
    marginal = stats.multivariate_normal(0 * Y, 1000 * design @ design.T + 900 * np.eye(len(Y)))
    assert_allclose(prior.update(statistics).mean, mean, atol=1e-3)
    assert_allclose(prior.log_evidence(statistics), marginal.logpdf(Y), rtol=1e-6)


@pytest.mark.parametrize("use_statistics", [False, True], ids=["rows", "statistics"])
def test_regression_gradient_is_exact_at_zero_weights_and_zero_columns(use_statistics):
    (basis, design), weights = make_spline_design(120), np.arange(133.0) % 3
    prior = LinearRegression(np.zeros(9), 10, dof=3, scale=900)

    def compute_output(weights):
        data, options = (design, Y), {"sample_weight": weights}
        if use_statistics:
            data, options = js.spline.statistics(basis, X, Y, sample_weight=weights), {}
        return prior.update(data, **options).mean[1] + prior.log_evidence(data, **options)

    def compute_expected_output(weights):
        """Return the same in float64, up to a constant."""
        precision, cross = design.T * weights @ design + np.eye(9) / 10, design.T @ (weights * Y)
        mean, dof = np.linalg.solve(precision, cross), 3 + weights.sum()
        scale = 900 + weights @ Y**2 - mean @ cross
        log_normalizer = dof * np.log(np.pi * scale) + np.linalg.slogdet(precision)[1]
        return mean[1] + special.gammaln(dof / 2) - log_normalizer / 2

    direction = np.random.default_rng(0).random(133) * (weights == 0)
    change = compute_expected_output(weights + 1e-6 * direction) - compute_expected_output(weights)
    gradient = np.asarray(jax.jit(jax.grad(compute_output))(weights))
    assert_allclose(gradient @ direction, change / 1e-6, rtol=1e-3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: BetaBernoulli(0, 1), "a is 0.0"),
        (lambda: BetaBernoulli(1, 1).update([0, 2]), r"data\[1\] is 2.0.*from 0 to 1"),
        (lambda: DirichletCategorical([1, 1]).log_predictive(0.5), "an integer"),
        (lambda: DirichletCategorical(1), "at least 2 outcomes"),
        (lambda: NormalInverseWishart([0, 0], 1, 1, 1), "above D - 1 = 1"),
        (lambda: PRIORS["normal"]().update(np.ones((2, 5))), r"must be \(rows, 2\)"),
        (lambda: LinearRegression([0, 0], 1), "either noise_variance"),
        (lambda: LinearRegression([0, 0], -SCALE, noise_variance=1), "positive definite"),
        (lambda: PRIORS["known noise"]().update(np.ones((3, 2))), "as x, y"),
        (lambda: PRIORS["known noise"]().update(np.ones((3, 2)), [1, 2]), "must have shapes"),
        (lambda: PRIORS["known noise"]().update(np.ones((1, 2)), [np.nan]), r"y\[0\] is nan"),
    ],
)
def test_invalid_input_raises(call, message):
    with pytest.raises(ValueError, match=message):
        call()
