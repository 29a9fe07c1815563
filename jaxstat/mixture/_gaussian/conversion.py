"""Validate a `GaussianMixture` argument, convert its covariance type, or merge mixtures."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array

from jaxstat._core.numerics import linalg
from jaxstat._core.pytree import cast_to_working_precision, replace
from jaxstat._core.types import HostOrDeviceArray
from jaxstat._core.validation.arguments import check_type
from jaxstat._core.validation.input_schema import remove_schema, set_schema
from jaxstat.mixture._gaussian.covariance_structures import check_covariance, get_structure
from jaxstat.mixture._gaussian.density import get_dense_factors
from jaxstat.mixture._gaussian.distribution import GaussianMixture, construct_mixture


def validate_model(
    name: str, model: GaussianMixture, covariance: str | None, dim: int
) -> GaussianMixture:
    """Return one mixture over `dim` columns in working precision, converted to `covariance`."""
    check_type(name, model, GaussianMixture)
    if model.log_weights.ndim > 1:
        raise ValueError(
            f"{name} must be one mixture, not a batch of {model.log_weights.shape[:-1]}: "
            "select one with jax.tree.map, or use jax.vmap."
        )
    if model.dim != dim:
        raise ValueError(f"x has {dim} columns, but {name} has {model.dim}.")
    model = cast_to_working_precision(remove_schema(model))
    if covariance is None:
        return model
    check_covariance(covariance)
    return model if covariance == model.covariance else convert_covariance(model, covariance)


@functools.partial(jax.jit, static_argnames="covariance")
def convert_covariance(model: GaussianMixture, covariance: str) -> GaussianMixture:
    """Return the nearest mixture of another type, by pooling covariances or dropping entries."""
    factors, structure = model.cholesky_factors, get_structure(covariance)
    if structure.is_shared and len(factors) > 1:
        factors = linalg.to_dense(factors, model.dim)
        whitened = linalg.multiply(linalg.inverse(factors[:1]), factors)
        pooled = structure.pool(model.weights[:, None, None] * linalg.compute_gram_matrix(whitened))
        min_pivots = jnp.finfo(pooled.dtype).eps * linalg.diagonal(pooled)
        factors = linalg.multiply(factors[:1], linalg.cholesky(pooled, min_pivots))
    factors = structure.project_factors(factors, model.num_components, model.dim)
    return replace(model, cholesky_factors=factors, covariance=covariance)


def merge_mixtures(
    models: list[GaussianMixture], log_weights: HostOrDeviceArray
) -> GaussianMixture:
    """Return one mixture of all the components of weighted mixtures, or of batches of them."""
    all_names = list(dict.fromkeys(model.names for model in models if model.names))
    if len(all_names) > 1:
        raise ValueError(f"The mixtures are of different columns: {all_names[0]}, {all_names[1]}.")
    merged = _concatenate_components(list(map(remove_schema, models)), log_weights)
    requires_float64 = any(model.requires_float64 for model in models)
    return set_schema(merged, all_names[0] if all_names else None, requires_float64)


@jax.jit
def _concatenate_components(models: list[GaussianMixture], log_weights: Array) -> GaussianMixture:
    def flatten_batch(model: GaussianMixture, log_weight: Array) -> GaussianMixture:
        log_batch_size = math.log(model.log_weights[..., 0].size)
        return construct_mixture(
            (model.log_weights + log_weight - log_batch_size).ravel(),
            jax.tree.map(lambda leaf: leaf.reshape(-1, model.dim), model.locations),
            get_dense_factors(model).reshape(-1, model.dim, model.dim),
            "full",
        )

    flattened = map(flatten_batch, models, log_weights)
    return jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *flattened)
