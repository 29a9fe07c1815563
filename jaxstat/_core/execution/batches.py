"""`vmap` in batches of limited size: the traced core of `map_items`."""

import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import PyTree

from jaxstat._core.execution.mesh import SINGLE_DEVICE, DeviceMesh
from jaxstat._core.numerics.batch_sizes import compute_batch_sizes
from jaxstat._core.pytree import tree_index


def map_in_batches[Result](
    function: Callable[..., Result],
    items: PyTree,
    max_batch_size: int,
    mesh: DeviceMesh = SINGLE_DEVICE,
) -> Result:
    """Return `vmap(function)(items)`, computed in batches on each item shard of `mesh`.

    The last batch is padded, whereas `lax.map` would compile `function` again for a remainder.
    """
    num_items = len(jax.tree.leaves(items)[0])
    if mesh.num_item_shards > 1:
        local_results = map_in_batches(function, mesh.get_local_items(items), max_batch_size)
        return mesh.all_gather_items(local_results, num_items)
    num_batches, batch_size = compute_batch_sizes(num_items, max_batch_size)
    if batch_size == 1:
        return lax.map(function, items)
    if num_batches == 1:
        return jax.vmap(function)(items)
    padded_size = num_batches * batch_size
    indices = jnp.minimum(jnp.arange(padded_size), num_items - 1).reshape(num_batches, batch_size)
    results = lax.map(jax.vmap(function), tree_index(items, indices))
    return jax.tree.map(
        lambda leaf: leaf.reshape(padded_size, *leaf.shape[2:])[:num_items], results
    )


def limit_vmap_batch_size(function: Callable, max_batch_size: int) -> Callable:
    """Return `function` with a `vmap` rule that runs in batches. It has no derivative.

    A batched loop runs until its slowest item finishes, so on a CPU small batches are faster.
    """
    wrapped = jax.custom_batching.custom_vmap(function)

    @wrapped.def_vmap
    def map_arguments(axis_size: int, in_batched: list, *arguments: PyTree) -> tuple:
        leaves, structure = jax.tree.flatten(arguments)
        is_batched = jax.tree.leaves(in_batched)

        def call_with_item(item_leaves: list) -> PyTree:
            remaining = iter(item_leaves)
            pairs = zip(leaves, is_batched, strict=True)
            merged = [next(remaining) if flag else leaf for leaf, flag in pairs]
            return function(*jax.tree.unflatten(structure, merged))

        batched_leaves = list(itertools.compress(leaves, is_batched))
        results = map_in_batches(call_with_item, batched_leaves, max_batch_size)
        return results, jax.tree.map(lambda _: True, results)

    return wrapped
