"""A Poisson family through the unchanged EM and Gibbs code, against NumPy and an enumeration."""

import itertools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

from jaxstat._core.execution import make_executor
from jaxstat.mcmc._config import validate_config
from jaxstat.mcmc._loop import advance_chains
from jaxstat.mixture._data.column_statistics import build_dataset
from jaxstat.mixture._data.validation import validate_input
from jaxstat.mixture._em.iteration import EMProblem
from jaxstat.mixture._em.multistart import run_multistart
from jaxstat.mixture._em.single_start import run_single_start
from jaxstat.mixture._gibbs.chains import build_sampler_state
from jaxstat.mixture._gibbs.relabeling import relabel_draws
from jaxstat.mixture._gibbs.target import PosteriorTarget
from jaxstat.mixture._model.constraints import ModelConstraints
from tests import support
from tests.mixture.poisson_family import DirichletGamma, PoissonFamily, PoissonMixture

WEIGHTS, RATES = np.array([0.2, 0.3, 0.5]), np.array([[1.0, 9], [6, 2], [12, 10]])
# More rows than one block and than the subsample of the starts.
ROWS = np.random.default_rng(0).poisson(np.repeat(RATES, [1000, 1500, 2500], 0))
# Eight observations, as distinct values with frequencies.
VALUES, FREQUENCIES = np.array([0, 1, 2, 4, 7]), np.array([2, 2, 1, 1, 2])
CONCENTRATION, GAMMA_SHAPE, GAMMA_RATE = 1.0, 2.0, 0.5
SUPPORT = np.arange(10)


def run_numpy_em(weights, rates, num_steps):
    """Return the weights, the rates and the log-likelihood after `num_steps` steps."""

    def compute_log_joint():
        return np.log(weights) + stats.poisson.logpmf(ROWS[:, None], rates).sum(2)

    for _ in range(num_steps):
        responsibilities = special.softmax(compute_log_joint(), 1)
        weights = responsibilities.mean(0)
        rates = responsibilities.T @ ROWS / responsibilities.sum(0)[:, None]
    return weights, rates, special.logsumexp(compute_log_joint(), 1).sum()


def assert_fit(fit, weights, rates, log_likelihood, tolerance):
    assert_allclose(np.exp(np.asarray(fit.model.log_weights)), weights, rtol=tolerance)
    assert_allclose(fit.model.rates, rates, rtol=tolerance)
    assert_allclose(fit.log_likelihood, log_likelihood, rtol=1e-6)
    assert_allclose(fit.bic, 8 * np.log(len(ROWS)) - 2 * log_likelihood, rtol=1e-6)


@pytest.fixture(scope="module")
def dataset():
    return build_dataset(validate_input(ROWS))


def test_em_steps_match_numpy(dataset):
    start = PoissonMixture(np.log(np.full(3, 1 / 3, np.float32)), np.float32(RATES + 2))
    problem = EMProblem(dataset, ModelConstraints(), None, 3, has_fixed_num_steps=True)
    fit = run_single_start(start, problem, "unrolled", make_executor())
    # Each step adds blocks of 2,500 rows in float32.
    assert_fit(fit, *run_numpy_em(np.full(3, 1 / 3), RATES + 2, 3), tolerance=1e-4)


def test_multistart_finds_the_maximum_and_sorts_its_components(dataset):
    constraints, executor = ModelConstraints(), make_executor()
    fit = run_multistart(
        jax.random.key(0), dataset, PoissonFamily(), 3, constraints, executor, use_moves=True
    )
    assert fit.converged
    assert not np.any(fit.collapsed)
    assert_fit(fit, *run_numpy_em(WEIGHTS, RATES, 50), tolerance=1e-3)


def enumerate_posterior():
    """Return the predictive probabilities of `SUPPORT`, then P(both components are occupied)."""
    x = np.repeat(VALUES, FREQUENCIES)
    assignments = np.eye(2)[list(itertools.product(range(2), repeat=len(x)))]
    counts = assignments.sum(1)
    concentrations = CONCENTRATION + counts
    shapes, rates = GAMMA_SHAPE + x @ assignments, GAMMA_RATE + counts
    log_terms = special.gammaln(concentrations) + special.gammaln(shapes) - shapes * np.log(rates)
    probabilities = special.softmax(log_terms.sum(1))
    weights = concentrations / concentrations.sum(1, keepdims=True)
    pmf = (weights * stats.nbinom.pmf(SUPPORT[:, None, None], shapes, rates / (rates + 1))).sum(2)
    return np.r_[pmf @ probabilities, (counts > 0).all(1) @ probabilities]


def sample_posterior(gamma_shape):
    dataset = build_dataset(validate_input(VALUES, FREQUENCIES))
    hyperparameters = [CONCENTRATION] * 2, [[gamma_shape]] * 2, [[GAMMA_RATE]] * 2
    prior = jax.device_put(DirichletGamma(*map(np.float32, hyperparameters)))
    lengths = {"num_warmup": 50, "num_draws": 400, "thin": 1}
    config = validate_config(make_executor(), num_chains=64, **lengths)
    target = PosteriorTarget(dataset, prior, prior, config.num_warmup)
    state = build_sampler_state(jax.random.key(0), target, None, config)
    return advance_chains(state, config.executor, **lengths).draws


def compute_z_scores(draws):
    weights, rates = np.exp(np.asarray(draws.model.log_weights)), np.asarray(draws.model.rates)
    pmf = (weights[..., None] * stats.poisson.pmf(SUPPORT, rates)).sum(2)
    is_occupied = np.asarray(draws.num_occupied) == 2
    mean, standard_error = support.compute_mean_and_error(np.dstack([pmf, is_occupied]))
    return np.abs(mean - enumerate_posterior()) / standard_error


@pytest.fixture(scope="module")
def draws():
    return sample_posterior(GAMMA_SHAPE)


def test_chains_match_the_enumerated_posterior(draws):
    assert compute_z_scores(draws).max() < 4


def test_enumeration_detects_a_wrong_prior():
    assert compute_z_scores(sample_posterior(GAMMA_SHAPE + 0.25)).max() > 8


def test_relabeling_removes_label_switching(draws):
    relabeled = relabel_draws(draws.model, np.ones(2, np.float32), make_executor())
    is_ascending = [np.diff(model.rates, axis=2) > 0 for model in (draws.model, relabeled)]
    assert 0.4 < is_ascending[0].mean() < 0.6
    assert is_ascending[1].mean() > 0.9
