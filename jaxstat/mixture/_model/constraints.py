"""The set of mixtures that an algorithm ranges over.

A smaller or simpler mixture can be stored as a larger, more general one: inactive components have
weight zero, and the parameters satisfy the simpler structure by value. Size and structure are then
traced values, so one compiled program serves all the candidates of a search.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PyTree

from jaxstat._core.pytree import pytree, replace, static
from jaxstat._core.types import HostOrDeviceArray
from jaxstat.mixture._data.dataset import Dataset
from jaxstat.mixture._protocol import Mixture, ParameterDistribution, get_family


@pytree
class FixedParameters[Model: Mixture]:
    """The parameters of `model` that are listed in `names`."""

    model: Model
    names: tuple[str, ...] = static()

    def apply(self, model: Model) -> Model:
        """Return `model` with the fixed parameters replaced by their values."""
        return replace(model, **self._get_fields())

    def refine_classes(self, classes: Array) -> Array:
        """Split exchangeability classes wherever the components' fixed values differ."""
        leaves = jax.tree.leaves([classes, *self._get_fields().values()])
        columns = [leaf.reshape(len(leaf), -1) for leaf in leaves if len(leaf) == len(classes)]
        table = jnp.concatenate(columns, 1)
        return (table[:, None] == table[None]).all(2).argmax(1)

    def _get_fields(self) -> dict[str, PyTree]:
        fields = get_family(self.model).parameter_fields
        return {fields[name]: getattr(self.model, fields[name]) for name in self.names}


@pytree
class ModelConstraints:
    """A prior and restrictions. The defaults allow every model of one shape, with a flat prior."""

    prior: ParameterDistribution | None = None
    num_active: int | Array | None = None
    """The number of leading components that have positive weight."""
    structure_index: int | Array | None = None
    """The family's index of the submodel; for Gaussians, the index in `COVARIANCE_TYPES`."""
    fixed: FixedParameters | None = None

    def apply[Model: Mixture](self, model: Model) -> Model:
        """Project `model` onto the constraints."""
        if self.fixed is not None:
            model = self.fixed.apply(model)
        if self.num_active is not None:
            log_weights = jnp.where(self.get_active_mask(model), model.log_weights, -jnp.inf)
            model = replace(model, log_weights=log_weights)
        if self.structure_index is not None:
            model = get_family(model).project_model(model, self.structure_index)
        return model

    def count_active(self, model: Mixture) -> int | Array:
        """Return the number of active components."""
        return model.num_components if self.num_active is None else self.num_active

    def get_active_mask(self, model: Mixture) -> HostOrDeviceArray:
        """Return whether each component is active."""
        return np.arange(model.num_components) < self.count_active(model)

    def count_parameters(self, model: Mixture) -> int | Array:
        """Return the number of free parameters."""
        fixed_names = () if self.fixed is None else self.fixed.names
        return get_family(model).count_parameters(
            self.count_active(model), model.dim, fixed_names, self.structure_index
        )

    def get_exchangeability_classes(self, model: Mixture, dataset: Dataset) -> Array:
        """Return one number per component, equal for components that may be permuted."""
        if self.prior is None:
            concentration = jnp.asarray(self.get_active_mask(model) * 1.0)
        else:
            concentration = self.prior.concentration
        classes = dataset.get_exchangeability_classes(concentration)
        return classes if self.fixed is None else self.fixed.refine_classes(classes)
