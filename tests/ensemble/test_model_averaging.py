"""Bayesian model averaging against Gaussian process formulas."""

import pickle
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import interpolate, special, stats

import jaxstat as js
from jaxstat.conjugate import LinearRegression
from jaxstat.ensemble import average

RNG = np.random.default_rng(0)
X = RNG.random(60)
Y = 0.3 * np.sin(4 * X) + 0.4 * RNG.normal(size=60)
GRID = np.linspace(X.min(), X.max(), 9)
NOISE_VARIANCE = 0.16


class ProcessPosterior(NamedTuple):
    log_evidence: float
    grid_mean: np.ndarray
    grid_variance: np.ndarray


def condition_process(features, prior_covariance):
    """Condition the Gaussian process `features(x) @ coefficients` on the data."""
    design, grid_design = features(X), features(GRID)
    covariance = design @ prior_covariance @ design.T + NOISE_VARIANCE * np.eye(len(X))
    cross_covariance = grid_design @ prior_covariance @ design.T
    gain = np.linalg.solve(covariance, cross_covariance.T).T
    log_determinant = np.linalg.slogdet(2 * np.pi * covariance)[1]
    prior_variance = np.diag(grid_design @ prior_covariance @ grid_design.T)
    return ProcessPosterior(
        -(Y @ np.linalg.solve(covariance, Y) + log_determinant) / 2,
        gain @ Y,
        prior_variance - (gain * cross_covariance).sum(1),
    )


def compute_linear_features(x):
    return np.c_[np.ones(len(x)), x]


def compute_step_features(x):
    return np.c_[x < 0.7, x >= 0.7].astype(float)


def make_spline_features(num_basis):
    knots = X.min() + np.ptp(X) * np.arange(-3, num_basis + 1) / (num_basis - 3)
    return interpolate.BSpline(knots, np.eye(num_basis), 3)


def fit_spline(x=X, y=Y, num_basis=6, tau=0.3, **options):
    return js.spline.fit(
        x, y, num_basis=num_basis, tau=tau, noise_variance=NOISE_VARIANCE, **options
    )


def make_balanced_prior(posteriors):
    """Return prior weights that give every model a substantial posterior probability."""
    return np.exp([-posterior.log_evidence for posterior in posteriors]).round() * [3, 1, 2]


def assert_matches_processes(result, posteriors, prior, offset=0):
    log_evidences, means, variances = map(np.array, zip(*posteriors, strict=True))
    weights = special.softmax(log_evidences + np.log(prior))
    assert weights.min() > 0.01
    mean, within_variance = weights @ means, weights @ variances
    between_variance = weights @ (means - mean) ** 2
    assert_allclose(result.weights, weights, rtol=2e-3)
    assert_allclose(np.asarray(result.predict(GRID)) - offset, mean, atol=1e-3)
    assert_allclose(result.within_variance(GRID), within_variance, rtol=5e-3)
    assert_allclose(result.between_variance(GRID), between_variance, rtol=5e-3)
    assert_allclose(result.std(GRID), np.sqrt(within_variance + between_variance), rtol=5e-3)
    density = weights @ stats.norm.pdf(0.3, means, np.sqrt(variances + NOISE_VARIANCE))
    assert_allclose(np.exp(result.log_prob(GRID, np.full(9, 0.3 + offset))), density, rtol=2e-3)


def test_average_of_regressions_and_a_spline_with_proper_priors():
    linear_features = [compute_linear_features, compute_step_features]
    linear_prior = LinearRegression([0, 0], 1, noise_variance=NOISE_VARIANCE)
    spline = fit_spline(prior="identity", tau=1)
    models = [*(linear_prior.update(features(X), Y) for features in linear_features), spline]
    log_evidences = [linear_prior.log_evidence(features(X), Y) for features in linear_features]
    log_evidences.append(spline.log_evidence)
    posteriors = [condition_process(features, np.eye(2)) for features in linear_features]
    posteriors.append(condition_process(make_spline_features(6), np.eye(6)))
    prior = make_balanced_prior(posteriors)
    result = average(models, log_evidences, prior=prior, features=[*linear_features, None])
    assert_matches_processes(pickle.loads(pickle.dumps(result)), posteriors, prior)
    from_bic = average(models, bic=-2 * np.array(log_evidences, float) + 1e9, prior=prior)
    assert_allclose(from_bic.weights, result.weights, rtol=1e-5)


def test_improper_prior_cancels_between_splines_on_different_bases():
    """The improper prior is the limit of one diffuse prior on linear functions, for any basis."""

    def condition_spline(num_basis, tau):
        differences = np.diff(np.eye(num_basis), 2, axis=0)
        covariance = 1e5 * np.eye(num_basis + 2)
        covariance[2:, 2:] = tau * np.linalg.pinv(differences.T @ differences, rtol=1e-10)
        basis = make_spline_features(num_basis)
        return condition_process(lambda x: np.c_[compute_linear_features(x), basis(x)], covariance)

    settings = [(6, 0.3), (40, 0.001), (40, 0)]
    posteriors = [condition_spline(num_basis, tau) for num_basis, tau in settings]
    fits = [fit_spline(X, Y + 1e6, num_basis, tau) for num_basis, tau in settings]
    prior = make_balanced_prior(posteriors)
    assert_matches_processes(average(fits, prior=prior), posteriors, prior, offset=1e6)
    assert_allclose(jax.jit(average)(fits).weights, average(fits).weights, rtol=1e-4)


@pytest.mark.parametrize(
    "options",
    [{"prior": "identity", "tau": 1}, {"tau": np.inf}, {"x": X**2}],
    ids=["proper", "unpenalized", "other x"],
)
def test_different_improper_priors_raise(options):
    fits = [fit_spline(), fit_spline(**options)]
    for log_evidences in None, [fit.log_evidence for fit in fits]:
        with pytest.raises(ValueError, match="improper priors on different subspaces"):
            average(fits, log_evidences)


def test_models_of_different_observations_raise():
    prior = LinearRegression([0, 0], 1, noise_variance=NOISE_VARIANCE)

    def fit_models(x, y):
        return fit_spline(x, y), prior.update(compute_linear_features(x), y)

    spline, linear = fit_models(X, Y + 5)
    reversed_spline, reversed_linear = fit_models(X[::-1], Y[::-1] + 5)
    assert_allclose(average([spline, reversed_spline]).weights, 0.5, rtol=1e-3)
    assert_allclose(average([linear, reversed_linear], [0, 0]).weights, 0.5)
    for y in np.log(Y + 5), Y + 6, np.r_[Y[1:] + 5, 5]:
        other_spline, other_linear = fit_models(X, y)
        for arguments in ([spline, other_spline],), ([linear, other_linear], [0, 0]):
            with pytest.raises(ValueError, match=r"models\[1\] are of different observations"):
                average(*arguments)


def test_regression_with_unknown_noise_has_the_student_t_standard_deviation():
    design = compute_linear_features(X)
    posterior = LinearRegression([0, 0], 1, dof=1, scale=1).update(design[:6], Y[:6])
    variances = np.diag(design @ np.asarray(posterior.covariance) @ design.T)
    scales = np.sqrt(variances * float(posterior.scale) / 7)
    assert_allclose(posterior.std(design), stats.t(7, scale=scales).std(), rtol=1e-5)


def test_average_of_mixtures_is_the_weighted_sum_of_their_densities():
    # A saved posterior of these rows spares the compilation of a sampler.
    x = js.datasets.faithful()[:40] + np.array([1.7e9, 0])
    path = Path(__file__).parents[1] / "data" / "version_1.npz"
    posterior = js.load(path, code={"apply": np.dot, "kernel": np.dot})["posterior"]
    gaussian = js.mixture.GaussianMixture([1], [x.mean(0)], [np.cov(x.T)])
    fit = js.mixture.em(x, gaussian)
    result = average([fit, posterior, gaussian], np.log([0.2, 0.5, 0.3]) - 1e7)
    densities = np.exp([model.log_prob(x) for model in (fit.model, posterior, gaussian)])
    assert_allclose(np.exp(result.log_prob(x)), [0.2, 0.5, 0.3] @ densities, rtol=1e-4)
    assert_allclose(result.density.log_prob(x), result.log_prob(x), atol=0.03)
    assert_allclose(average([fit, fit]).weights, 0.5)
    assert_allclose(average({"a": fit, "b": fit}, prior={"b": 3, "a": 1}).weights, [0.25, 0.75])
    with pytest.raises(ValueError, match="labels are not comparable"):
        result.predict(x)
    for models, log_evidences, message in [
        ([fit, gaussian], None, "has no log evidence"),
        ([fit, js.mixture.em(x * [1, 2], gaussian)], None, "different observations"),
        ([fit, fit], [0], "must have 2 entries; got 1"),
        ([fit, fit], [0, np.nan], r"log_evidences\[1\] is nan"),
        ([fit, LinearRegression([0], 1, noise_variance=1)], [0, 0], "all mixtures or all"),
    ]:
        with pytest.raises(ValueError, match=message):
            average(models, log_evidences)
