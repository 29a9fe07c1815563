"""Workarounds for the behavior of XLA and `vmap` in JAX 0.12. See also `lapack`."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import PyTree

from jaxstat._core.pytree import tree_zeros_like


def attach_jvp(unbatched_function: Callable, batched: Callable) -> Callable:
    """Return `batched` with the JVP of `unbatched_function`: `custom_vmap` cannot be transposed."""
    function = jax.custom_jvp(lambda *arguments: batched(*arguments))
    function.defjvp(lambda primals, tangents: jax.jvp(unbatched_function, primals, tangents))
    return function


@jax.custom_batching.custom_vmap
def reduce_all_over_vmap(condition: Array) -> Array:
    """Whether a condition holds across every enclosing `vmap`.

    A `lax.cond` on the result stays a branch, where a batched condition would run both branches.
    The false branch must therefore be right for every item.
    """
    return jnp.all(condition)


@reduce_all_over_vmap.def_vmap
def _reduce_all_rule(
    axis_size: int, in_batched: list[bool], condition: Array
) -> tuple[Array, bool]:
    return reduce_all_over_vmap(condition), False


def call_without_fusion(function: Callable, *arrays: PyTree) -> PyTree:
    """Return `function(*arrays)`, with its arguments and results materialized on a CPU.

    There XLA fuses arithmetic into gathers and reshapes, and then fails to vectorize it. It fuses
    across `optimization_barrier` too, but not across a conditional with an opaque predicate.
    """

    def call_in_branch(*arrays: PyTree) -> PyTree:
        def return_zeros(*arrays: PyTree) -> PyTree:
            return tree_zeros_like(jax.eval_shape(function, *arrays))

        return lax.cond(lax.optimization_barrier(True), function, return_zeros, *arrays)

    return lax.platform_dependent(*arrays, cpu=call_in_branch, default=function)
