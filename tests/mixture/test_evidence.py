"""The evidence and its sampler, against enumeration and importance sampling.

The data is padded to the galaxies' number of rows, and mixtures to three components, so that
the cases share compiled programs.
"""

import functools

import numpy as np
import pytest
from jax.random import key
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import jaxstat as js
from jaxstat.mixture import GaussianMixture, Prior, log_evidence, select
from jaxstat.mixture._api import default_prior as default_prior_module
from jaxstat.mixture._selection import evidence as evidence_module
from tests import support
from tests.mixture import posterior_references as references
from tests.mixture.evidence_support import assert_evidence_close, run_estimator, sample_more_draws

pytestmark = pytest.mark.optimized

ENUMERABLE_CASE = support.load_reference("exact")["tiny_1d"]
ENUMERABLE_PRIOR = Prior(*references.get_exact_hyperparameters(ENUMERABLE_CASE))
GALAXIES = js.datasets.galaxies()
NUM_ROWS = len(GALAXIES)
UNIT_WEIGHTS = np.ones(NUM_ROWS)


def pad_rows(x, counts):
    return np.resize(x, NUM_ROWS), np.pad(counts, (0, NUM_ROWS - len(counts)))


def test_select_matches_enumeration_with_one_compilation(compilations):
    case, (x, weights) = ENUMERABLE_CASE, pad_rows(ENUMERABLE_CASE["x"], np.ones(10))
    options = {"criterion": "evidence", "prior": ENUMERABLE_PRIOR, "sample_weight": weights}
    with pytest.warns(js.ConvergenceWarning, match="best num_components"):
        result = select(key(0), x, num_components=[1, 2, 3], **options)
    assert [event["fun_name"] for event in compilations].count("jit(compute_log_ratios)") == 1
    log_evidences = [case["by_K"][k]["log_marginal_likelihood"] for k in "123"]
    for num_components, expected in enumerate(log_evidences, 1):
        assert_evidence_close(result.scores[num_components, "full"], expected)
    probabilities = special.softmax(log_evidences)
    assert_allclose(list(result.posterior.values()), probabilities, atol=0.015)
    assert_allclose(result.table["probability"], probabilities, atol=0.015)
    expected = probabilities @ [case["by_K"][k]["predictive_density"] for k in "123"]
    assert isinstance(result.density, GaussianMixture)
    actual = np.exp(result.density.log_prob(case["points"]))
    assert_allclose(actual, expected, atol=0.03 * expected.max())


def test_draws_match_enumeration():
    estimator = run_estimator(*pad_rows(ENUMERABLE_CASE["x"], np.ones(10)), ENUMERABLE_PRIOR, 3)
    references.assert_matches_enumeration(ENUMERABLE_CASE, 3, *sample_more_draws(estimator, 3))


def test_modes_have_their_posterior_mass():
    x, counts = pad_rows(*np.unique(references.make_three_clusters(), return_counts=True))
    estimator = run_estimator(x, counts, Prior(1, *references.THREE_CLUSTER_HYPERPARAMETERS), 2)
    parameters, _ = sample_more_draws(estimator, 2)
    references.assert_modes_have_posterior_mass(parameters, [1, 1])


def test_galaxies_match_importance_sampling():
    prior = Prior(*references.get_jags_hyperparameters())
    actual = log_evidence(key(0), GALAXIES, 3, prior=prior, sample_weight=UNIT_WEIGHTS)
    assert_evidence_close(actual, support.load_reference("jags")["log_marginal_likelihood"], 0.0013)


def make_two_clusters(separation):
    return np.random.default_rng(0).normal(size=2000) + separation * (np.arange(2000) % 2)


def make_histogram(rows):
    counts, edges = np.histogram(rows, NUM_ROWS)
    return (edges[1:] + edges[:-1]) / 2, counts


def run_importance_sampling(x, counts, separation):
    """Return the log evidence of two components, its error, and weighted draws of their means."""

    def compute_log_posterior(points):
        logit, means, log_stds = np.split(points, [1, 3], -1)
        log_weights, stds = special.log_expit(logit * [1, -1]), np.exp(log_stds)
        log_joints = log_weights + stats.norm.logpdf(x[:, None, None], means, stds)
        log_priors = log_weights + stats.norm.logpdf(means, 1, stds / 0.1**0.5)
        log_priors += stats.invgamma.logpdf(stds**2, 2, scale=1.5) + np.log(2) + 2 * log_stds
        return np.squeeze(np.logaddexp(*log_joints.T) @ counts + log_priors.sum(-1))

    mode = optimize.minimize(lambda point: -compute_log_posterior(point), [0, 0, separation, 0, 0])
    gradient = functools.partial(optimize.approx_fprime, f=compute_log_posterior, epsilon=1e-4)
    covariance = np.linalg.inv(-optimize.approx_fprime(mode.x, gradient, 1e-4))
    proposal = stats.multivariate_t(mode.x, 0.75 * (covariance + covariance.T), df=4, seed=0)
    points = proposal.rvs(10_000)
    ratios = np.exp(compute_log_posterior(points) + mode.fun - proposal.logpdf(points))
    expected, error = np.log(2 * ratios.mean()) - mode.fun, stats.sem(ratios) / ratios.mean()
    assert error < 0.03
    return expected, error, points[:, 1:3], ratios


def test_overlapping_clusters_match_importance_sampling():
    x = make_two_clusters(2.2)
    expected, error, *_ = run_importance_sampling(x, np.ones(len(x)), 2)
    assert_evidence_close(log_evidence(key(0), x, 2, prior=Prior(1, 1, 0.1, 4, 3)), expected, error)


def test_large_weights_give_the_evidence_and_posterior_of_repeated_rows():
    x, counts = make_histogram(make_two_clusters(5))
    expected, error, mean_draws, ratios = run_importance_sampling(x, counts, 5)
    estimator = run_estimator(x, counts, Prior(1, 1, 0.1, 4, 3), 2)
    assert_evidence_close(estimator.evidence, expected, error)
    expected_means = np.average(mean_draws, 0, ratios)
    expected_stds = np.sqrt(np.average((mean_draws - expected_means) ** 2, 0, ratios))
    means = np.sort(np.asarray(estimator.draws.means)[:, :, :2, 0]).reshape(-1, 2)
    assert (np.abs(means.mean(0) - expected_means) < 0.2 * expected_stds).all()
    assert_allclose(means.std(0), expected_stds, rtol=0.1)


def test_unconverged_estimate_warns(monkeypatch):
    monkeypatch.setattr(evidence_module, "MAX_LENGTH_FACTOR", 2)
    x, counts = make_histogram(make_two_clusters(2.2))
    options = {"prior": Prior(1, 1, 0.1, 4, 3), "sample_weight": counts, "num_warmup": 0, "thin": 1}
    with pytest.warns(js.ConvergenceWarning, match="has not converged"):
        assert not log_evidence(key(0), x, 3, **options).converged


@pytest.fixture(scope="module")
def default_prior():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(default_prior_module, "MAX_COMPONENTS", 3)
        yield Prior.from_data(GALAXIES, sample_weight=UNIT_WEIGHTS)


def test_default_prior_ignores_the_order_of_the_rows(default_prior):
    permuted_rows = np.random.default_rng(1).permutation(GALAXIES)
    actual = Prior.from_data(permuted_rows, sample_weight=UNIT_WEIGHTS)
    for name in ("mean", "mean_precision", "scale"):
        assert_allclose(getattr(actual, name), getattr(default_prior, name), rtol=1e-3)


def test_default_evidences_share_one_prior_and_ignore_redundant_columns(default_prior):
    options = {"sample_weight": UNIT_WEIGHTS}
    # Three components have the best BIC.
    with support.ignore_convergence_warnings():
        result = select(key(0), GALAXIES, num_components=[1, 2, 3], criterion="evidence", **options)
    assert_allclose(result.priors["full"].scale, default_prior.scale, rtol=1e-6)
    expected, actual = result.scores[3, "full"], log_evidence(key(1), GALAXIES, 3, **options)
    assert_evidence_close(actual, expected.value, expected.standard_error)
    redundant_x = np.c_[GALAXIES, np.ones(NUM_ROWS), 1 - 2 * GALAXIES]
    assert log_evidence(key(1), redundant_x, 3, **options).value == actual.value
