"""jaxstat's models inside a user's NumPyro model."""

import jax
import numpy as np
import numpyro
import pytest
from jax.random import key
from numpy.testing import assert_allclose
from numpyro.distributions import Normal
from numpyro.infer import MCMC, NUTS
from numpyro.infer.util import log_density

import jaxstat as js
from jaxstat.mixture._api.numpyro_sites import convert_to_sites
from jaxstat.mixture._gaussian.conversion import convert_covariance
from tests import support

ROWS = support.make_blobs()[::50]
HYPERPARAMETERS = [2, 20], np.array([1, 3]), 0.3, 5, np.array([[3, -1], [-1, 6]])


def run_sampler(kernel, *model_arguments):
    with support.disable_strict_checks():
        sampler = MCMC(kernel, num_warmup=500, num_samples=3000, progress_bar=False)
        sampler.run(key(0), *model_arguments)
        return jax.device_get(sampler.get_samples())


def compute_batch_mean_and_error(values):
    return support.compute_mean_and_error(values.reshape(20, -1, *values.shape[1:]))


@pytest.mark.parametrize("covariance", ["tied", "spherical"])
def test_mixture_converts_to_a_distribution(covariance):
    parameters = support.make_random_mixture(np.random.default_rng(0), 3, 2, covariance)

    @jax.jit
    def compute_log_prob(model):
        return convert_covariance(model, covariance).to_numpyro().log_prob(ROWS)

    with support.disable_strict_checks():
        actual = compute_log_prob(js.mixture.GaussianMixture(*parameters))
    expected = np.logaddexp.reduce(support.compute_log_joint(ROWS, *parameters), 1)
    assert_allclose(actual, expected, rtol=1e-5)


def compute_log_posterior(parameters, covariance, x, weights, labels):
    """Return the log density of the sites that represent `parameters`, up to a constant."""
    mixing_weights, means, covariances = parameters
    total = support.compute_log_prior(HYPERPARAMETERS, *parameters, covariance)
    if covariance in ("full", "tied"):
        factors = np.linalg.cholesky(covariances[: 1 if covariance == "tied" else None])
        total += (np.log(np.diagonal(factors, 0, 1, 2)) @ [2, 1]).sum()
    for row, weight, label in zip(x, weights, labels, strict=True):
        observed = np.flatnonzero(~np.isnan(row))
        marginals = means[:, observed], covariances[:, observed][..., observed]
        log_joint = support.compute_log_joint(row[None, observed], mixing_weights, *marginals)[0]
        total += weight * (np.logaddexp.reduce(log_joint) if label < 0 else log_joint[label])
    return total


@pytest.mark.parametrize(
    ("covariance", "is_incomplete"),
    [*((covariance, False) for covariance in support.COVARIANCE_TYPES), ("full", True)],
)
def test_mixture_model_has_the_posterior_density(covariance, is_incomplete):
    x, weights, labels = ROWS.copy(), np.arange(10) % 3, np.full(10, -1)
    options = {"covariance": covariance, "sample_weight": weights}
    if is_incomplete:
        x[[1, 5, 7], [0, 1, 1]], labels[[1, 2]] = np.nan, [1, 0]
        options["labels"] = labels
    prior, rng = js.mixture.Prior(*HYPERPARAMETERS), np.random.default_rng(0)

    @jax.jit
    def evaluate_model(model):
        sites = convert_to_sites(convert_covariance(model, covariance), prior)
        value, trace = log_density(js.mixture.numpyro_model, (x, 2, prior), options, sites)
        return value, trace["means"]["value"], trace["covariances"]["value"]

    differences = []
    for _ in range(3):
        parameters = support.make_random_mixture(rng, 2, 2, covariance)
        with support.disable_strict_checks():
            value, means, covariances = evaluate_model(js.mixture.GaussianMixture(*parameters))
        assert_allclose(means, parameters[1], atol=1e-5)
        assert_allclose(covariances, parameters[2], atol=1e-5)
        expected = compute_log_posterior(parameters, covariance, x, weights, labels)
        differences.append(float(value) - expected)
    assert np.ptp(differences) < 1e-3


def test_nuts_on_one_component_matches_the_conjugate_posterior():
    x = support.make_blobs()[::10, 0]
    samples = run_sampler(NUTS(js.mixture.numpyro_model), x, 1, js.mixture.Prior(1, 10, 5, 4, 2))
    scale = 2 + 50 * x.var() + 5 * 50 / 55 * (x.mean() - 10) ** 2
    for name, expected in {"means": (50 + x.sum()) / 55, "covariances": scale / 52}.items():
        mean, error = compute_batch_mean_and_error(samples[name])
        assert abs(mean - expected) < 4 * error


def test_spline_prior_gives_the_closed_form_posterior():
    x, y = js.datasets.motorcycle()
    basis = js.spline.BSpline.from_data(x, 10)

    def model():
        curve = js.spline.numpyro_prior("curve", basis, 500.0)
        numpyro.sample("y", Normal(curve(x), 30), obs=y)

    draws = run_sampler(NUTS(model))["curve"] @ np.asarray(basis(x[::20])).T
    exact = js.spline.fit(x, y, basis=basis, tau=500, noise_variance=900)
    mean, error = compute_batch_mean_and_error(draws)
    assert (np.abs(mean - exact.predict(x[::20])) < 4 * error).all()
    assert_allclose(draws.std(0), exact.std(x[::20]), rtol=0.08)


def test_gibbs_within_nuts_matches_nuts():
    x, prior = (
        np.random.default_rng(0).normal(size=(100, 1)),
        js.mixture.Prior(2, [2, 2], 0.1, 4, 2),
    )
    y = support.make_blobs()[::5] + x

    def model():
        slope = numpyro.sample("slope", Normal(0, 3))
        errors = js.mixture.numpyro_prior(2, prior, covariance="tied")
        numpyro.sample("y", errors.to_numpyro(), obs=y - slope * x)

    def estimate_moments(kernel):
        draws = run_sampler(kernel)
        maxima = draws["weights"].max(1), draws["means"].max(1)
        quantities = np.c_[draws["slope"], *maxima, draws["covariances"][:, 0, 0]]
        return compute_batch_mean_and_error(quantities)

    hybrid_kernel = js.mixture.numpyro_gibbs(
        NUTS(model), lambda sites: y - sites["slope"] * x, 2, prior, covariance="tied"
    )
    actual, actual_error = estimate_moments(hybrid_kernel)
    expected, expected_error = estimate_moments(NUTS(model))
    assert (np.abs(actual - expected) < 4 * np.hypot(actual_error, expected_error)).all()
