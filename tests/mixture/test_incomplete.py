"""EM with missing values, known labels and fixed parameters, against float64 computation."""

from typing import NamedTuple

import jax
import numpy as np
import pandas as pd
import pytest
from jax.random import key
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, special

import jaxstat as js
from jaxstat.mixture import GaussianMixture, em, fit, gibbs, select, statistics
from jaxstat.mixture._gaussian.conversion import convert_covariance
from tests import support
from tests.mixture.em_support import assert_parameters_close, compute_log_likelihood
from tests.support import BLOB_LABELS, COVARIANCE_TYPES, get_parameters, make_blobs


def mask_at_random(x, fraction):
    return np.where(np.random.default_rng(0).random(x.shape) < fraction, np.nan, x)


X = mask_at_random(make_blobs() - 2 * BLOB_LABELS[:, None], 0.2)
LABELS = np.where(np.arange(500) % 50 == 0, 1 - BLOB_LABELS, -1)
IDENTITIES = [np.eye(2)] * 2


class RowConditionals(NamedTuple):
    """The distribution of each row under each component, given its observed values."""

    log_joint: np.ndarray
    means: np.ndarray
    covariances: np.ndarray


def condition_on_observed(x, weights, means, covariances):
    log_joint, row_means = np.zeros((len(x), len(weights))), x[:, None].repeat(len(weights), 1)
    row_covariances = np.zeros((*row_means.shape, x.shape[1]))
    for pattern in np.unique(np.isnan(x), axis=0):
        rows = (np.isnan(x) == pattern).all(1)
        missing, observed = np.flatnonzero(pattern), np.flatnonzero(~pattern)
        for k, (mean, covariance) in enumerate(zip(means, covariances, strict=True)):
            marginal = covariance[np.ix_(observed, observed)]
            offsets = x[np.ix_(rows, observed)] - mean[observed]
            gain = np.linalg.solve(marginal, covariance[observed])
            distances = (np.linalg.solve(marginal, offsets.T).T * offsets).sum(1)
            log_determinant = np.linalg.slogdet(2 * np.pi * marginal)[1]
            log_joint[rows, k] = np.log(weights[k]) - (distances + log_determinant) / 2
            row_means[np.ix_(rows, [k], missing)] = (mean + offsets @ gain)[:, None, missing]
            row_covariances[rows, k] = covariance - covariance[:, observed] @ gain
    return RowConditionals(log_joint, row_means, row_covariances)


def maximize_observed_likelihood(x, labels=None, **fixed):
    """Return the maximum and the parameters there, by BFGS from the truth."""

    def unpack(point):
        factors = np.tril(point[5:].reshape(2, 2, 2))
        parameters = {
            "weights": special.expit([point[0], -point[0]]),
            "means": point[1:5].reshape(2, 2),
            "covariances": factors @ factors.mT,
        }
        return list((parameters | fixed).values())

    def compute_loss(point):
        log_joint = condition_on_observed(x, *unpack(point)).log_joint
        if labels is not None:
            log_joint[labels >= 0, 1 - labels[labels >= 0]] = -np.inf
        return -special.logsumexp(log_joint, 1).sum()

    means = [0, 0, 3, 3] if labels is None else [3, 3, 0, 0]
    result = optimize.minimize(compute_loss, [0, *means, *np.ravel(IDENTITIES)], jac="3-point")
    return -result.fun, unpack(result.x)


def assert_observed_likelihood_maximum(result, labels=None, **fixed):
    log_likelihood, parameters = maximize_observed_likelihood(X, labels, **fixed)
    assert_allclose(result.log_likelihood, log_likelihood, atol=2e-3)
    assert_parameters_close(result.model, parameters, atol=2e-3)
    num_parameters = 11 - sum({"weights": 1, "means": 4, "covariances": 6}[name] for name in fixed)
    num_rows = (~np.isnan(X)).any(1).sum()
    assert_allclose(result.bic, num_parameters * np.log(num_rows) - 2 * log_likelihood, atol=0.01)


@pytest.mark.parametrize("covariance", COVARIANCE_TYPES)
def test_densities_imputations_and_statistics_for_any_pattern(covariance):
    rng = np.random.default_rng(0)
    mixture = support.make_random_mixture(rng, 3, 5, covariance, separation=1)
    x = support.draw_rows(rng, *mixture, 4000)
    x[::3], x[1::3], x[0] = mask_at_random(x[::3], 0.5), mask_at_random(x[1::3], 0.1), np.nan
    model = convert_covariance(
        GaussianMixture(mixture[0], mixture[1] + 1e6, mixture[2]), covariance
    )
    expected = condition_on_observed(x, *mixture)
    responsibilities = special.softmax(expected.log_joint, 1)
    assert_allclose(model.log_prob(x + 1e6), special.logsumexp(expected.log_joint, 1), atol=1e-4)
    assert_allclose(model.responsibilities(x + 1e6), responsibilities, atol=1e-4)
    imputed = np.einsum("nk,nkd->nd", responsibilities, expected.means)
    assert_allclose(model.impute(x + 1e6) - 1e6, imputed, atol=1e-4)

    responsibilities[np.isnan(x).all(1)] = 0
    actual, counts = statistics(model, x + 1e6), responsibilities.sum(0)
    means = np.einsum("nk,nkd->kd", responsibilities, expected.means) / counts[:, None]
    offsets = expected.means - means
    second_moments = expected.covariances + offsets[..., None] * offsets[:, :, None]
    scatter = np.einsum("nk,nkde->kde", responsibilities, second_moments)
    scatter *= 1 if covariance in ("full", "tied") else np.eye(5)
    assert_allclose(actual.counts, counts, rtol=1e-5)
    assert_allclose(actual.means - 1e6, means, atol=1e-4)
    assert_allclose(actual.scatter, scatter, atol=0.05)

    rows, is_free = x[2::3][:7], np.array([True, False, True, False, True])
    expected = condition_on_observed(np.where(is_free, np.nan, rows), *mixture)
    conditional = model.condition([3, 1], rows[:, [3, 1]] + 1e6)
    assert_allclose(conditional.weights, special.softmax(expected.log_joint, 1), atol=1e-5)
    assert_allclose(conditional.means - 1e6, expected.means[..., is_free], atol=1e-5)
    covariances = expected.covariances[..., is_free, :][..., is_free]
    assert_allclose(conditional.covariances, covariances, atol=1e-5)


def test_missing_at_random_is_unbiased():
    x = np.random.default_rng(0).multivariate_normal([0, 0], [[1, 0.8], [0.8, 1]], 30_000)
    x[x[:, 0] > np.median(x[:, 0]), 1] = np.nan
    start, is_complete = GaussianMixture([1], [[0, 0]], [np.eye(2)]), ~np.isnan(x[:, 1])
    _, (mean,), (covariance,) = get_parameters(em(x, start).model)
    # The likelihood factors into the first column's and a regression on it (Anderson, 1957).
    slope, intercept = np.polyfit(*x[is_complete].T, 1)
    noise_variance = np.var(x[is_complete, 1] - slope * x[is_complete, 0])
    assert_allclose(mean, [x[:, 0].mean(), intercept + slope * x[:, 0].mean()], atol=1e-3)
    expected = x[:, 0].var() * np.outer([1, slope], [1, slope]) + np.diag([0, noise_variance])
    assert_allclose(covariance, expected, atol=1e-3)
    assert_allclose(covariance, [[1, 0.8], [0.8, 1]], atol=0.08)


def test_fit_with_labels_and_fixed_covariances():
    fixed = {"covariances": np.array([np.eye(2), 2 * np.eye(2)])}
    result = fit(key(0), pd.DataFrame(X), 2, labels=LABELS, fixed=fixed)
    assert_observed_likelihood_maximum(result, LABELS, **fixed)


def test_em_with_labels_and_fixed_weights_and_means():
    fixed = {"weights": np.r_[0.3, 0.7], "means": np.array([[3, 2.5], [0, 0.5]])}
    start = GaussianMixture([0.5, 0.5], [[3, 3], [0, 0]], IDENTITIES)
    assert_observed_likelihood_maximum(em(X, start, labels=LABELS, fixed=fixed), LABELS, **fixed)


def test_select_supports_missing_values():
    result = select(key(0), X, num_components=[1, 2, 3], covariance="full", criterion="icl")
    assert_observed_likelihood_maximum(result.fits[2, "full"])


def test_large_data_with_few_labels_and_mostly_incomplete_rows():
    rng = np.random.default_rng(0)
    mixture = support.make_random_mixture(rng, 3, 4, separation=4)
    x, labels = support.draw_rows(rng, *mixture, 30_000), np.full(30_000, -1)
    x[:3], labels[:3] = mixture[1], np.arange(3)
    x[3:] = mask_at_random(x[3:], 0.3)
    assert_parameters_close(fit(key(0), x, 3, labels=labels).model, mixture, atol=0.08)


def test_incomplete_datasets_fit_under_vmap():
    is_used = np.arange(500) % 3 > 0
    datasets = np.stack([X, np.where(is_used[:, None], X, 1e30), X * [1, np.nan]])
    weights = np.stack([np.ones(500), is_used, np.ones(500)])
    fit_batch = jax.vmap(
        lambda x, w: fit(key(0), x, 2, sample_weight=w, missing=True, num_starts=4)
    )
    results = jax.device_get(jax.jit(fit_batch)(datasets, weights))
    assert results.converged.tolist() == [True, True, False]
    expected = [maximize_observed_likelihood(x)[0] for x in (X, X[is_used])]
    assert_allclose(results.log_likelihood[:2], expected, atol=2e-3)


def test_row_without_observed_values_carries_no_information():
    x, start = make_blobs(), GaussianMixture([0.5, 0.5], [[0, 0], [3, 3]], IDENTITIES)
    x[450:] = np.nan
    result = em(x, start)
    log_likelihood = compute_log_likelihood(x[:450], *get_parameters(result.model))
    assert_allclose(result.bic, 11 * np.log(450) - 2 * log_likelihood, rtol=1e-6)
    assert_array_equal(np.round(np.asarray(result.model.log_prob(x[-1:])), 5), [0])


def test_fixed_weights_are_matched_to_their_clusters():
    rng, weights = np.random.default_rng(0), np.r_[3, 7, 1, 5, 2, 6, 4] / 28
    x = rng.normal(size=2000) + 10 * rng.choice(7, 2000, p=weights)
    for seed in range(3):
        model = fit(key(seed), x, 7, fixed={"weights": weights}).model
        assert_allclose(np.ravel(model.means), 10 * np.arange(7), atol=0.5)


def test_column_unobserved_in_one_cluster_is_flagged():
    x = pd.DataFrame(make_blobs() + 20 * BLOB_LABELS[:, None]).convert_dtypes()
    x.iloc[302:, 1] = pd.NA
    start = GaussianMixture([0.5, 0.5], [[0, 0], [25, 25]], IDENTITIES)
    with pytest.warns(js.ConvergenceWarning, match="in some columns"):
        assert em(x, start, max_steps=20, tolerance=0).collapsed.tolist() == [False, True]
    assert jax.jit(start.predict)(np.array([[25, np.nan], [25, 25]])).tolist() == [-1, 1]


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (X * [1, np.nan], {}, "Column 1 of x is NaN in every row"),
        (X, {"labels": LABELS + 1}, r"labels\[0\] is 2.0, but must be a component from 0 to 1"),
        (X, {"labels": LABELS[1:]}, "x has 500 rows"),
        (X, {"fixed": "means"}, "must give the values"),
        (X, {"fixed": {"sigma": 1}}, "fixed must be one of"),
        (X, {"fixed": {"weights": [0.2, 0.3, 0.5]}}, r"fixed\['weights'\] has shape \(3,\)"),
        (X, {"fixed": {"covariances": [np.eye(2), 9 * np.eye(2)]}, "covariance": "tied"}, "type"),
        (X, {"missing": "drop"}, "missing must be"),
    ],
)
def test_invalid_input_raises(x, options, message):
    for call in fit, gibbs:
        with pytest.raises(ValueError, match=message):
            call(key(0), x, 2, **options)
