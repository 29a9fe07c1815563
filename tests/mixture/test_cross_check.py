"""The posterior of the galaxies against JAGS and NUTS."""

import dataclasses

import numpy as np
import pytest
from jax.random import key

import jaxstat as js
from jaxstat.mixture import Prior, cross_check, gibbs
from tests import support
from tests.mixture.posterior_references import compute_log_joints, get_jags_hyperparameters

pytestmark = pytest.mark.optimized

GALAXIES = js.datasets.galaxies()


@pytest.fixture(scope="module")
def posterior():
    return gibbs(key(0), GALAXIES, 3)


def test_posterior_matches_jags():
    expected = support.load_reference("jags")
    draws = gibbs(key(0), GALAXIES, 3, prior=Prior(*get_jags_hyperparameters())).draws
    parameters = support.get_parameters(draws)
    weights, means, variances = (values.reshape(32, 2000, 3) for values in parameters)
    order = np.argsort(means, -1)
    quantities = {
        "ordered_means": np.take_along_axis(means, order, -1),
        "weights_by_ordered_mean": np.take_along_axis(weights, order, -1),
        "sds_by_ordered_mean": np.take_along_axis(np.sqrt(variances), order, -1),
        "predictive_density": np.exp(compute_log_joints(expected["grid"], *parameters)).sum(-1),
        "loglik": np.logaddexp.reduce(compute_log_joints(GALAXIES, *parameters), -1).sum(-1),
    }
    for name, values in quantities.items():
        mean, error = support.compute_mean_and_error(values)
        z_scores = (mean - expected[name]["mean"]) / np.hypot(error, expected[name]["mcse"])
        assert np.abs(z_scores).max() < 4, name


@pytest.mark.parametrize("seed", range(6))
def test_multimodal_posterior_gives_no_false_positive(posterior, seed):
    draws = gibbs(key(seed), GALAXIES, 3, prior=posterior.prior)
    report = cross_check(key(100 + seed), GALAXIES, draws)
    assert report.agrees, report
    assert "agree with NUTS" in str(report)


@pytest.mark.parametrize(
    "change", [{"concentration": 3}, {"scale": 8}, {"mean_precision": 0.05}], ids=str
)
def test_different_prior_is_detected(posterior, change):
    prior = dataclasses.replace(posterior.prior, **change)
    report = cross_check(key(1), GALAXIES, posterior, prior=prior)
    assert not report.agrees, report
    assert "DISAGREE" in str(report)


def test_different_data_is_detected(posterior):
    assert not cross_check(key(1), GALAXIES + 0.2, posterior).agrees


def test_data_of_another_shape_raises(posterior):
    with pytest.raises(ValueError, match=r"drawn from \(82, 1\)"):
        cross_check(key(1), GALAXIES[:9], posterior)


def test_different_data_raises_if_it_is_subsampled(posterior):
    with pytest.raises(ValueError, match="differs"):
        cross_check(key(1), 3 * GALAXIES, posterior, max_rows=40)


def test_divergent_nuts_is_inconclusive(posterior):
    prior = dataclasses.replace(posterior.prior, concentration=1e-4, scale=300)
    with support.ignore_convergence_warnings():
        sparse_posterior = gibbs(key(0), GALAXIES, 3, prior=prior, num_draws=2000)
    with pytest.warns(js.ConvergenceWarning, match="inconclusive: NUTS diverged"):
        report = cross_check(key(1), GALAXIES, sparse_posterior, num_warmup=30, num_draws=20)
    assert not report.agrees
