"""Geweke's joint-distribution test of the sweep, for every covariance type."""

import jax
import numpy as np
import pytest
from jax.random import key
from scipy import stats

from jaxstat._core.execution import RowPartition
from jaxstat._core.numerics.double_word import DoubleWord
from jaxstat._core.pytree import replace
from jaxstat.mixture import GaussianMixture, Prior
from jaxstat.mixture._data.column_statistics import build_dataset
from jaxstat.mixture._data.validation import validate_input
from jaxstat.mixture._gaussian.conjugate import broadcast_prior
from jaxstat.mixture._gaussian.conversion import convert_covariance
from jaxstat.mixture._gibbs.sweep import run_sweep
from tests.mixture.prior_sampling import PRIOR, sample_prior
from tests.support import COVARIANCE_TYPES, get_parameters

pytestmark = pytest.mark.optimized


@jax.jit
def sweep_chains(step_key, models, x, template, prior):
    """Sweep each model on its own rows. The column statistics only select the kernel."""

    def sweep_chain(chain_key, model, rows):
        dataset = replace(template, source=RowPartition((DoubleWord(rows.T, None), None, None)))
        return run_sweep(chain_key, convert_covariance(model, prior.covariance), dataset, prior)[0]

    return jax.vmap(sweep_chain)(jax.random.split(step_key, len(x)), models, x)


def compute_test_functions(weights, means, matrices):
    offsets = means[:, 0] - PRIOR[1]
    distances = np.einsum("si,sij,sj->s", offsets, np.linalg.inv(matrices[:, 0]), offsets)
    ratios = np.round(matrices[:, 0, 0, 0] / matrices[:, 1, 1, 1], 4)
    entries, determinants = matrices[:, 1].reshape(-1, 4), np.linalg.det(matrices)
    return np.c_[weights[:, 0], means.reshape(-1, 4), entries, distances, ratios, determinants]


def compute_geweke_p_value(covariance, sampler_prior):
    """Test that simulating data and then running a sweep leaves the prior invariant."""
    rng, num_chains = np.random.default_rng(0), 20_000
    prior = broadcast_prior(sampler_prior, covariance, 2)
    template = build_dataset(validate_input(np.random.default_rng(1).normal(size=(100, 2))))
    state, chains = sample_prior(rng, PRIOR, covariance, num_chains), np.arange(num_chains)[:, None]
    for step in range(8):
        weights, means, matrices = state
        labels = (rng.random((num_chains, 5)) > weights[:, :1]).astype(int)
        noise = np.linalg.cholesky(matrices)[chains, labels] @ rng.normal(
            size=(num_chains, 5, 2, 1)
        )
        x = means[chains, labels] + noise[..., 0]
        state = get_parameters(sweep_chains(key(step), GaussianMixture(*state), x, template, prior))
    expected = compute_test_functions(*sample_prior(rng, PRIOR, covariance, num_chains))
    p_values = stats.ks_2samp(compute_test_functions(*state), expected).pvalue
    return p_values.min() * len(p_values)


@pytest.mark.parametrize("covariance", COVARIANCE_TYPES)
def test_sweep_passes_geweke_test(covariance):
    assert compute_geweke_p_value(covariance, Prior(*PRIOR)) > 0.001


def test_geweke_test_detects_half_a_degree_of_freedom():
    assert compute_geweke_p_value("full", Prior(*PRIOR[:3], PRIOR[3] + 0.5, PRIOR[4])) < 1e-6
