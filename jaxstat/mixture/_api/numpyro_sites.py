"""The conversion between a mixture and the sites of its NumPyro model, in the prior's units."""

import functools
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax import Array

from jaxstat._core.numerics import linalg
from jaxstat.mixture._api.prior import Prior
from jaxstat.mixture._gaussian.covariance_structures import get_structure
from jaxstat.mixture._gaussian.distribution import GaussianMixture, construct_mixture

# NUTS cannot start on the boundary of the simplex.
MIN_SITE_WEIGHT = 1e-6


@functools.partial(jax.jit, static_argnames="covariance")
def compute_site_scale(prior: Prior, covariance: str) -> Array:
    """Return the `(D, D)` Cholesky factor of the prior's scale, projected to `covariance`."""
    structure = get_structure(covariance)
    if structure.is_dense:
        return prior.scale_cholesky
    stds = linalg.compute_marginal_std(prior.scale_cholesky)
    if structure.is_isotropic:
        max_std = stds.max()  # Dividing by it prevents overflow.
        stds = jnp.full_like(stds, max_std * jnp.linalg.norm(stds / max_std)) / len(stds) ** 0.5
    return jnp.diag(stds)


def convert_to_sites(model: GaussianMixture, prior: Prior) -> dict[str, Array]:
    """Return the values of the sample sites that represent `model`."""
    whitening = linalg.inverse(compute_site_scale(prior, model.covariance))
    factors = linalg.multiply(whitening, linalg.to_dense(model.cholesky_factors, model.dim))
    sites = {"unit_means": linalg.matvec(whitening, model.locations - prior.location[None])}
    if model.num_components > 1:
        weights = jnp.maximum(model.weights, MIN_SITE_WEIGHT)
        sites["weights"] = weights / weights.sum()
    if linalg.is_diagonal(model.cholesky_factors):
        num_variances = model.cholesky_factors.shape[1]
        return sites | {"unit_variances": linalg.diagonal(factors)[:, :num_variances] ** 2}
    return sites | {"unit_factors": factors}


def convert_from_sites(
    sites: Mapping[str, Array], prior: Prior, site_scale: Array
) -> GaussianMixture:
    """Return the mixture that `sites` represent, with the covariance type "full"."""
    dim = len(site_scale)
    if "unit_factors" in sites:
        factors = sites["unit_factors"]
    else:
        factors = linalg.to_dense(jnp.sqrt(sites["unit_variances"])[..., None], dim)
    locations = prior.location[None] + linalg.matvec(site_scale, sites["unit_means"])
    log_weights = jnp.log(sites.get("weights", jnp.ones(1)))
    factors = jnp.broadcast_to(linalg.multiply(site_scale, factors), (len(log_weights), dim, dim))
    return construct_mixture(log_weights, locations, factors, "full")
