"""The parameters given the statistics: the posterior's mode for EM, and a sample for Gibbs."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxstat._core.pytree import replace, tree_where
from jaxstat.mixture._data.dataset import Dataset
from jaxstat.mixture._model.capabilities import FixableParameters, RegularizedEstimation
from jaxstat.mixture._model.constraints import FixedParameters, ModelConstraints
from jaxstat.mixture._protocol import (
    Mixture,
    ParameterDistribution,
    SufficientStatistics,
    get_family,
)

# A component with a smaller fraction of the total weight is empty.
EMPTY_WEIGHT = 1e-15


def update_posterior(
    prior: ParameterDistribution, statistics: SufficientStatistics, dataset: Dataset
) -> ParameterDistribution:
    """Return the distribution of the parameters given `statistics`."""
    return get_family(prior).update_posterior(prior, statistics, dataset)


def sample_parameters[Model: Mixture](
    key: Array, posterior: ParameterDistribution[Model], fixed: FixedParameters | None
) -> Model:
    """Sample a mixture from `posterior`, given the `fixed` parameters."""
    if fixed is None:
        return posterior.sample(key)
    family = get_family(posterior)
    if isinstance(family, FixableParameters):
        return fixed.apply(family.sample_given_fixed(key, posterior, fixed))
    return fixed.apply(posterior.sample(key))


def estimate_parameters[Model: Mixture](
    model: Model, statistics: SufficientStatistics, dataset: Dataset, constraints: ModelConstraints
) -> Model:
    """Return the mode of the posterior given `statistics`, before `constraints.apply`.

    Without a prior, an empty component keeps its parameters from `model`.
    """
    family = get_family(model)
    if isinstance(family, RegularizedEstimation):
        posterior = family.update_regularized_posterior(model, statistics, dataset, constraints)
    else:
        posterior = family.update_posterior(constraints.prior, statistics, dataset)
    if constraints.fixed is not None and isinstance(family, FixableParameters):
        posterior = family.condition_on_fixed(posterior, constraints.fixed)
    mode = posterior.mode()
    if constraints.prior is not None:
        return mode

    is_occupied = statistics.counts > EMPTY_WEIGHT * dataset.total_weight

    def keep_if_empty(new: Array, previous: Array) -> Array:
        return new if len(new) == 1 else tree_where(is_occupied, new, previous)

    return replace(jax.tree.map(keep_if_empty, mode, model), log_weights=mode.log_weights)


def compute_log_prior(model: Mixture, prior: ParameterDistribution | None) -> Array:
    """Return the term that `prior` adds to the log-likelihood in EM's objective."""
    if prior is None:
        return jnp.zeros((), model.dtype)
    return get_family(model).compute_log_prior(prior, model)


def compute_log_weight_mode(mode_counts: Array) -> Array:
    """Return the log of the mode of Dirichlet(`mode_counts` + 1), finite for every component."""
    minimum = jnp.finfo(mode_counts.dtype).tiny ** 0.5
    counts = jnp.maximum(mode_counts, 0)
    weights = jnp.maximum(counts / jnp.maximum(counts.sum(), minimum), minimum)
    return jnp.log(weights / weights.sum())
