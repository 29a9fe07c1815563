"""One sweep of the data-augmentation Gibbs sampler (Diebolt and Robert, 1994)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxstat.mixture._data.dataset import Dataset
from jaxstat.mixture._model.constraints import FixedParameters
from jaxstat.mixture._model.expectation import sample_statistics
from jaxstat.mixture._model.update import sample_parameters, update_posterior
from jaxstat.mixture._protocol import Mixture, ParameterDistribution


class SweepResult[M: Mixture](NamedTuple):
    model: M
    conditional: ParameterDistribution
    """The posterior given the sampled labels, from which `model` was drawn."""
    num_occupied: Array
    """The number of components to which at least one row was assigned."""


@jax.jit
def run_sweep[M: Mixture](
    key: Array,
    model: M,
    dataset: Dataset,
    prior: ParameterDistribution,
    fixed: FixedParameters | None = None,
) -> SweepResult[M]:
    """Sample the labels given the parameters, then the parameters given the labels."""
    label_key, parameter_key = jax.random.split(key)
    max_cancellation = _compute_sampling_cancellation_limit(model, dataset)
    statistics = sample_statistics(label_key, model, dataset, max_cancellation=max_cancellation)
    conditional = update_posterior(prior, statistics, dataset)
    new_model = sample_parameters(parameter_key, conditional, fixed)
    return SweepResult(new_model, conditional, (statistics.counts > 0).sum())


def _compute_sampling_cancellation_limit(model: Mixture, dataset: Dataset) -> Array:
    """Limit rounding errors to a few percent of each component's posterior standard deviation."""
    return jnp.clip(1e5 / jnp.sqrt(dataset.total_weight * model.weights), 300, 3e4)
