"""The sampler on data with more than two clusters, or with superfluous components."""

import jax
import numpy as np
import pytest
from jax.random import key
from numpy.testing import assert_allclose
from scipy import stats

import jaxstat as js
from jaxstat.mixture import Prior, gibbs
from tests import support
from tests.support import get_parameters

pytestmark = pytest.mark.optimized


def test_no_chain_stays_in_a_minor_mode():
    weights = np.array([0.5, 0.25, 0.12, 0.07, 0.04, 0.02])
    centers = 10.0 * np.array([[0, 0], [1, 1], [2, 0], [3, 2], [4, 0], [5, 1]])
    x = np.repeat(centers, (1000 * weights).astype(int), 0)
    x += np.random.default_rng(0).normal(size=x.shape)
    draws = gibbs(key(0), x, 6, prior=Prior(1, [20, 5], 1e-3, 4, 4), num_draws=300).draws
    assert np.abs(np.asarray(draws.means).mean(1) - centers).max() < 0.6
    assert np.abs(np.asarray(draws.weights).mean(1) - weights).max() < 0.005


def test_empty_components_are_drawn_from_the_prior():
    x = np.random.default_rng(0).normal(size=(1000, 2)) + 5 * support.BLOB_LABELS.repeat(2)[:, None]
    with support.ignore_convergence_warnings():
        posterior = gibbs(key(0), x, 6, prior=Prior(1e-3, [2, 2], 0.1, 6, 3), num_draws=300)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(posterior.draws))
    assert np.isfinite(posterior.log_prob(x[::10])).all()
    assert (np.asarray(posterior.num_occupied) == 2).mean() > 0.9
    weights, means, covariances = get_parameters(posterior.draws)
    is_empty = weights < 1e-20
    # An inverse-Wishart's diagonal is inverse-gamma, and a mean is normal given it.
    variances = covariances[is_empty][:, 0, 0]
    assert stats.kstest(variances, stats.invgamma(5 / 2, scale=3 / 2).cdf).pvalue > 1e-3
    z_scores = (means[is_empty][:, 0] - 2) / np.sqrt(variances / 0.1)
    assert stats.kstest(z_scores, "norm").pvalue > 1e-3


@pytest.mark.usefixtures("x64")
def test_iris_components_match_the_species_in_float64():
    x = js.datasets.iris().astype(np.float32)
    posterior = gibbs(key(0), x, 3)
    assert posterior.draws.covariances.dtype == posterior.log_prob(x).dtype == np.float64
    assert (np.asarray(posterior.num_occupied) == 3).mean() > 0.99
    species = np.unique(js.datasets.iris_species(), return_inverse=True)[1]
    assert (np.asarray(posterior.predict(x)) == species).mean() > 0.95
    assert_allclose(posterior.summary("means")["mean"][:4], x[species == 0].mean(0), atol=0.02)
