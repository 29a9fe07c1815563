"""The densities behind mode jumps and the evidence, and the default prior, by covariance type."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

from jaxstat._core.pytree import replace
from jaxstat.mixture import GaussianMixture, Prior
from jaxstat.mixture._api.default_prior import derive_hyperparameters
from jaxstat.mixture._api.prior import validate_prior
from jaxstat.mixture._gaussian.conversion import convert_covariance
from jaxstat.mixture._gibbs.mode_jump import estimate_proposal_log_density
from jaxstat.mixture._protocol import get_family
from tests import support

HYPERPARAMETERS = np.array([3.0, 2.0, 1.0]), [0.0, 0.0], 1.0, 6.0, np.array([[4, 1], [1, 3.0]])

pytestmark = pytest.mark.parametrize("covariance", support.COVARIANCE_TYPES)


def make_parameters(covariance, num_active):
    """Return the parameters of the active components, and the mixture that pads them to three."""
    weights = np.array([0.2, 0.3, 0.5]) * (np.arange(3) < num_active)
    weights, means = weights / weights.sum(), np.eye(3, 2) / 2
    covariances = np.multiply.outer([0.5, 0.7, 1], [[1, 0.3], [0.3, 0.8]])
    covariances = support.restrict_covariances(covariances, weights, covariance)
    model = convert_covariance(GaussianMixture(weights, means, covariances), covariance)
    return [values[:num_active] for values in (weights, means, covariances)], model


def pack_free_parameters(weights, means, covariances, covariance):
    """Return the parameters with respect to which `support.compute_log_prior` is a density."""
    covariance_entries = {
        "full": covariances[:, *np.tril_indices(2)],
        "tied": covariances[0][np.tril_indices(2)],
        "diag": covariances[:, [0, 1], [0, 1]],
        "spherical": covariances[:, 0, 0],
    }
    return jnp.concatenate([weights[1:], means.ravel(), covariance_entries[covariance].ravel()])


@pytest.mark.parametrize("num_active", [3, 2])
def test_both_bridge_proposals_and_the_prior_have_one_base_measure(covariance, num_active):
    parameters, model = make_parameters(covariance, num_active)
    is_active = np.arange(3) < num_active
    prior = validate_prior(Prior(*HYPERPARAMETERS), covariance, 3, 2)
    prior = replace(prior, concentration=np.float32(HYPERPARAMETERS[0] * is_active))
    uniforms = np.random.default_rng(0).random((50_000, 3), np.float32)
    outputs = jax.device_get(evaluate_densities(prior, model, is_active, uniforms))
    assert_allclose(outputs["decoded_covariances"][:num_active], parameters[2], atol=1e-5)

    # Relative to the flat coordinates, each density gains the Jacobian of `decode`.
    jacobian = outputs["jacobian"][:, outputs["is_free"]]
    jacobian = jacobian[np.abs(jacobian).sum(1) > 0]
    log_measure = outputs["log_measure"] - np.linalg.slogdet(jacobian)[1]
    hyperparameters = HYPERPARAMETERS[0][:num_active], *HYPERPARAMETERS[1:]
    log_densities = [
        support.compute_log_prior(
            hyperparameters, *(p[list(order)] for p in parameters), covariance
        )
        for order in itertools.permutations(range(num_active))
    ]
    assert_allclose(outputs["log_prior"] + log_measure, log_densities[0], atol=1e-4)
    ratios = np.exp(outputs["estimates"] + log_measure - special.logsumexp(log_densities))
    tolerance = 4 * ratios.std() / np.sqrt(len(ratios))
    assert abs(ratios.mean(dtype=float) - 1) < tolerance < 0.01


@jax.jit
def evaluate_densities(prior, model, is_active, uniforms):
    family = get_family(model)
    reference = replace(model, cholesky_factors=1.3 * model.cholesky_factors)
    coordinates = family.make_flat_coordinates(reference, is_active)
    point, log_measure = coordinates.encode(model)

    def decode_free_parameters(point):
        decoded = coordinates.decode(point)
        parameters = decoded.weights, decoded.locations.rounded(), decoded.covariances
        return pack_free_parameters(*parameters, model.covariance)

    estimate = jax.vmap(estimate_proposal_log_density, (None, None, 0, None))
    return {
        "log_prior": family.compute_log_density(prior, model),
        "estimates": estimate(prior, model, uniforms, jnp.array(False)),
        "log_measure": log_measure,
        "is_free": coordinates.get_free_mask(),
        "jacobian": jax.jacfwd(decode_free_parameters)(point),
        "decoded_covariances": coordinates.decode(point).covariances,
    }


def test_default_prior_does_not_inflate_the_variances_of_distant_clusters(covariance):
    variances, means, cluster_size = np.array([1.0, 1.2]), np.array([-2e4, 2e4]), 500
    model = convert_covariance(GaussianMixture([0.5, 0.5], means, variances), covariance)
    prior = derive_hyperparameters(model, np.zeros(2, bool), np.float32([3e4]), np.float32(1000))
    dof, scale, precision = (
        np.asarray(v).item() for v in (prior.dof, prior.scale, prior.mean_precision)
    )
    counts = np.full(2, cluster_size)
    sums = counts * variances + precision * (means - np.asarray(prior.mean)) ** 2
    if covariance == "tied":
        counts, sums, variances = counts.sum(), sums.sum(), variances.mean()
    assert_allclose((scale + sums) / (dof + counts - 2), variances, rtol=0.02)
