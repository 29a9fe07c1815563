"""Validation and tracing of the functions, start and data that a user passes to `mcmc.run`."""

import functools
import warnings
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PyTree

from jaxstat._core.pytree import tree_unflatten_like
from jaxstat._core.types import ArrayLike, HostOrDeviceArray
from jaxstat._core.user_code.callables import StaticValue, make_static_value
from jaxstat._core.validation.arrays import downcast_array
from jaxstat._core.validation.frames import convert_frame, is_frame, is_series


class TracedFunction(NamedTuple):
    function: StaticValue
    """Keyed on what it computes now."""
    result_shapes: PyTree


def validate_pytree(name: str, tree: PyTree) -> PyTree:
    """Convert the leaves of `tree`, and its lists of numbers, Series and DataFrames, to arrays."""

    def is_numeric_list(node: object) -> bool:
        return isinstance(node, list) and all(
            np.isscalar(item) or is_numeric_list(item) for item in node
        )

    def convert_leaf(leaf: ArrayLike) -> HostOrDeviceArray:
        if isinstance(leaf, jax.Array):
            return leaf
        is_table = is_frame(leaf) or is_series(leaf)
        # A copy, since a run retains its data and JAX may alias a host array.
        return downcast_array(name, np.array(convert_frame(name, leaf) if is_table else leaf))

    return jax.tree.map(convert_leaf, tree, is_leaf=is_numeric_list)


def get_shapes(tree: PyTree) -> PyTree:
    """Return the shapes and dtypes of `tree`, without weak types."""
    return jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct(jnp.shape(leaf), jax.typeof(leaf).dtype), tree
    )


def trace_function(
    function: Callable, *arguments: PyTree, wrapper: Callable | None = None
) -> TracedFunction:
    """Trace `function`, or a `wrapper` that calls it, once for its cache key and result shapes."""
    result_shapes = []

    def record_shapes(*arguments: PyTree) -> PyTree:
        result = (wrapper or function)(*arguments)
        result_shapes.append(get_shapes(result))
        return result

    static_function = make_static_value(function, *arguments, probe=record_shapes)
    if not result_shapes:  # Under `disable_jit`, nothing was traced.
        jax.eval_shape(record_shapes, *arguments)
    return TracedFunction(static_function, result_shapes[0])


def trace_kernel(
    key: Array, kernel: Callable, state_shapes: PyTree, data: PyTree
) -> TracedFunction:
    """Trace `kernel` until the state's dtypes reach a fixed point.

    A start written as 0 is an integer, and a float dtype may need one step to reach each leaf.
    """
    wrapper = functools.partial(_call_checked_kernel, kernel)
    for _ in range(1 + len(jax.tree.leaves(state_shapes))):
        static_kernel, new_shapes = trace_function(kernel, key, state_shapes, data, wrapper=wrapper)
        if jax.tree.leaves(new_shapes) == jax.tree.leaves(state_shapes):
            break
        state_shapes = tree_unflatten_like(state_shapes, new_shapes)
    return TracedFunction(static_kernel, state_shapes)


def _call_checked_kernel(kernel: Callable, key: Array, state: PyTree, data: PyTree) -> PyTree:
    """Return the next state, and raise if it has other shapes or was rounded to integers."""
    old_shapes = jax.tree.map(lambda leaf: list(leaf.shape), state)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "scatter inputs have incompatible types", FutureWarning)
        try:
            new_state = kernel(key, state, data)
        except FutureWarning as warning:
            raise ValueError(
                "kernel writes values into an array of a narrower dtype, which would round them: "
                "pass start as floats, such as [0.0, 0.0]."
            ) from warning
    new_shapes = jax.tree.map(lambda leaf: list(jnp.shape(leaf)), new_state)
    # jaxstat's models compare by identity, so they must be flattened to compare equal.
    if old_shapes != new_shapes and jax.tree.flatten(old_shapes) != jax.tree.flatten(new_shapes):
        raise ValueError(
            f"kernel must return a state shaped like start, {old_shapes}, not {new_shapes}."
        )
    return new_state
