"""Diagnostics of a fit's components. A family with a bounded likelihood reports only empty ones."""

import jax.numpy as jnp
from jax import Array

from jaxstat.mixture._data.dataset import Dataset
from jaxstat.mixture._model.capabilities import DegeneracyReport, RegularizedEstimation
from jaxstat.mixture._model.constraints import ModelConstraints
from jaxstat.mixture._model.update import EMPTY_WEIGHT
from jaxstat.mixture._protocol import Mixture, get_family


def detect_degeneracy(
    model: Mixture, dataset: Dataset, constraints: ModelConstraints
) -> DegeneracyReport:
    """Diagnose the components of a fit."""
    family = get_family(model)
    if isinstance(family, RegularizedEstimation):
        return family.detect_degeneracy(model, dataset, constraints)
    is_empty = (model.weights <= EMPTY_WEIGHT) & constraints.get_active_mask(model)
    return DegeneracyReport(jnp.zeros_like(is_empty), is_empty, jnp.zeros((), model.dtype))


def find_unobserved_components(
    model: Mixture, dataset: Dataset, constraints: ModelConstraints
) -> Array:
    """Return which components have too few observed values to be estimated."""
    family = get_family(model)
    if isinstance(family, RegularizedEstimation):
        return family.find_unobserved_components(model, dataset, constraints)
    return jnp.zeros(model.num_components, bool)


def reset_degenerate_components[Model: Mixture](
    model: Model, subsample: Dataset, constraints: ModelConstraints
) -> Model:
    """Widen the components that have too few rows in `subsample`, before a fit to all rows."""
    family = get_family(model)
    if isinstance(family, RegularizedEstimation):
        return family.reset_degenerate_components(model, subsample, constraints)
    return model
