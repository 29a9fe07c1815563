"""Simpler covariance structures stored as full ones; see `ModelConstraints.structure_index`."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxstat._core.numerics import linalg
from jaxstat._core.pytree import replace
from jaxstat.mixture._data.dataset import Dataset
from jaxstat.mixture._gaussian.covariance_structures import (
    CovarianceStructure,
    evaluate_for_structure,
)
from jaxstat.mixture._gaussian.distribution import GaussianMixture
from jaxstat.mixture._gaussian.statistics import Statistics
from jaxstat.mixture._model.constraints import ModelConstraints


def query_structure(
    model: GaussianMixture,
    constraints: ModelConstraints,
    function: Callable[[CovarianceStructure], ArrayLike],
) -> Array:
    """Return `function` of the structure that `model` has under `constraints`."""
    return evaluate_for_structure(function, model.structure, constraints.structure_index)


def find_redundant_columns(
    model: GaussianMixture, dataset: Dataset, constraints: ModelConstraints
) -> Array:
    """Return which columns have no variance to estimate."""
    return query_structure(
        model, constraints, lambda structure: structure.find_redundant_columns(dataset)
    )


def has_shared_covariance(model: GaussianMixture, constraints: ModelConstraints) -> Array:
    """Return whether all components have one covariance."""
    return jnp.asarray(query_structure(model, constraints, lambda structure: structure.is_shared))


def project_model(model: GaussianMixture, structure_index: int | Array) -> GaussianMixture:
    """Return a full model whose covariances have the structure at `structure_index`."""
    factors = model.cholesky_factors

    def project(structure: CovarianceStructure) -> Array:
        if structure.is_shared:
            return factors[model.log_weights.argmax()][None]
        projected = structure.project_factors(factors, model.num_components, model.dim)
        return linalg.to_dense(projected, model.dim)

    projected = evaluate_for_structure(project, model.structure, structure_index)
    return replace(model, cholesky_factors=projected)


def project_statistics(
    statistics: Statistics, model: GaussianMixture, constraints: ModelConstraints
) -> Statistics:
    """Return statistics whose full covariances are the structure's maximum-likelihood ones."""
    if constraints.structure_index is None:
        return statistics
    counts = statistics.counts[:, None, None]
    mean, scatter = statistics.compute_mean_and_scatter()

    def project(structure: CovarianceStructure) -> Array:
        if structure.is_dense:
            return (
                counts * structure.pool(scatter) / counts.sum() if structure.is_shared else scatter
            )
        variances = linalg.diagonal(scatter)
        if structure.is_isotropic:  # The scatter is whitened, with another scale per column.
            scales = linalg.diagonal(statistics.transform.cholesky_factors)
            squared_scales = (scales / scales.max(1, keepdims=True)) ** 2
            variances = (squared_scales * variances).mean(1, keepdims=True) / squared_scales
        return linalg.to_dense(variances[..., None], model.dim)

    projected = query_structure(model, constraints, project)
    second_moment = projected + linalg.outer(statistics.first_moment, mean, projected)
    return replace(statistics, second_moment=second_moment)
