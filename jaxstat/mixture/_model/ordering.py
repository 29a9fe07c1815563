"""The order of a mixture's components."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxstat.mixture._protocol import Mixture, get_family


def permute_components[Model: Mixture](model: Model, order: Array) -> Model:
    """Return the same mixture, with component `order[k]` at index `k`."""
    return jax.tree.map(lambda leaf: leaf if len(leaf) == 1 else leaf[order], model)


def compute_component_order(model: Mixture, classes: Array) -> Array:
    """Return the permutation that sorts the components within each exchangeability class."""
    order = jnp.lexsort([*get_family(model).get_sort_keys(model), classes])
    return jnp.zeros_like(order).at[jnp.argsort(classes)].set(order)
