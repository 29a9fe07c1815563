"""Validation of a user's statistic and its data, and calls to the statistic."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from jaxstat._core.pytree import cast_to_working_precision, extract_public_fields
from jaxstat._core.tracing import get_float_dtype, is_concrete
from jaxstat._core.types import DataLike, HostOrDeviceArray
from jaxstat._core.user_code.callables import (
    StaticValue,
    accepts_arguments,
    call_user_function,
    make_static_value,
)
from jaxstat._core.validation.arrays import validate_float_array
from jaxstat._core.validation.frames import convert_frame, is_frame, is_series, read_numeric_columns

# What a statistic raises on data whose dtype or length it does not support.
UNSUPPORTED_INPUT_ERRORS = TypeError, IndexError, ValueError

type DataTree = PyTree[HostOrDeviceArray]
"""An array, or a tuple or dict of arrays with the same number of rows."""


@dataclasses.dataclass(frozen=True)
class Statistic:
    """A user's statistic as a hashable function that returns a tree of float arrays."""

    function: StaticValue
    unpacks_data: bool
    """Whether the arrays of a tuple are separate arguments."""
    is_weighted: bool

    def refresh_cache_key(self, data: DataTree, num_rows: int | None = None) -> "Statistic":
        """Key the statistic on what it now computes from `data`, or from `num_rows` of its rows."""
        shapes = get_shapes(data, num_rows)
        weights = jax.ShapeDtypeStruct(jax.tree.leaves(shapes)[0].shape[:1], get_float_dtype())
        arguments = self._get_arguments(shapes, weights)
        function = call_user_function(
            "statistic", make_static_value, self.function.value, *arguments
        )
        return dataclasses.replace(self, function=function)

    def _get_arguments(self, data: PyTree, weights: object) -> list[object]:
        arguments = list(data) if self.unpacks_data else [data]
        return [*arguments, weights] if self.is_weighted else arguments

    def __call__(self, data: DataTree, weights: jax.Array | None = None) -> PyTree[jax.Array]:
        dtype = get_float_dtype()
        if self.is_weighted and weights is None:
            weights = jnp.ones(count_rows(data), dtype)
        arguments = self._get_arguments(cast_to_working_precision(data), weights)
        value = call_user_function("statistic", self.function, *arguments)
        leaves, structure = jax.tree.flatten(extract_public_fields(value))
        numeric = jax.Array | np.ndarray | np.number | np.bool_ | int | float
        if not leaves or not all(isinstance(v, numeric) and jnp.isrealobj(v) for v in leaves):
            raise ValueError(f"statistic must return real numbers or arrays; got {value!r:.80}.")
        return jax.tree.unflatten(structure, [jnp.asarray(leaf, dtype) for leaf in leaves])


@functools.partial(jax.jit, static_argnums=0)
def compute_estimate(
    statistic: Statistic, data: DataTree, weights: jax.Array | None = None
) -> PyTree[jax.Array]:
    """Call `statistic` as a compiled program."""
    return statistic(data, weights)


def count_rows(data: DataTree) -> int:
    """Return the common length of the arrays of `data`."""
    return len(jax.tree.leaves(data)[0])


def get_shapes(data: DataTree, num_rows: int | None = None) -> PyTree[jax.ShapeDtypeStruct]:
    """Return the shapes of `data`, or of `num_rows` of its rows, in the working precision."""

    def get_shape(leaf: HostOrDeviceArray) -> jax.ShapeDtypeStruct:
        dtype = jax.dtypes.canonicalize_dtype(float if leaf.dtype.kind == "f" else leaf.dtype)
        return jax.ShapeDtypeStruct((num_rows or len(leaf), *leaf.shape[1:]), dtype)

    return jax.tree.map(get_shape, data)


def validate_statistic(function: Callable, data: DataTree, is_weighted: bool) -> Statistic:
    """Check that `function` accepts `data`, and weights if `is_weighted`."""
    if not callable(function):
        raise ValueError(f"statistic must be a function; got a {type(function).__name__}.")
    if is_weighted and function in (jnp.average, jnp.mean, jnp.std, jnp.var, jnp.sum):
        raise ValueError(
            f"The second argument of {function.__name__} is not weights: write a function "
            "such as lambda x, w: jnp.average(x, weights=w)."
        )
    unpacks_data = not accepts_arguments(function, 1 + is_weighted)
    if unpacks_data and not (
        isinstance(data, tuple) and accepts_arguments(function, len(data) + is_weighted)
    ):
        raise ValueError(
            "statistic must take (data, weights), since weighted is True."
            if is_weighted
            else "statistic must take only the data; pass weighted=True if it takes weights."
        )
    return Statistic(StaticValue(function), unpacks_data, is_weighted)


def validate_data_tree(data: PyTree, function: Callable, is_weighted: bool) -> DataTree:
    """Convert `data` to arrays. Frames become dicts of columns if `function` accepts only those."""

    def is_list(node: object) -> bool:
        return isinstance(node, list)

    def is_accepted(candidate: PyTree) -> bool:
        try:
            arrays = _convert_to_arrays(candidate)
            validate_statistic(function, arrays, is_weighted).refresh_cache_key(arrays)
        except KeyError:  # An unknown column name, which the actual call reports.
            return True
        except (*UNSUPPORTED_INPUT_ERRORS, AttributeError):
            return False
        return True

    if any(map(is_frame, jax.tree.leaves(data, is_list))) and not is_accepted(data):
        columns = jax.tree.map(
            lambda leaf: read_numeric_columns(leaf) if is_frame(leaf) else leaf,
            data,
            is_leaf=is_list,
        )
        data = columns if is_accepted(columns) else data
    return _convert_to_arrays(data)


def _convert_to_arrays(data: PyTree) -> DataTree:
    """Integer and Boolean arrays keep their dtypes."""

    def is_array_like(node: object) -> bool:
        is_scalar_tuple = isinstance(node, tuple) and all(np.isscalar(item) for item in node)
        return is_scalar_tuple or isinstance(node, list | range) or node is None

    def convert_leaf(path: jax.tree_util.KeyPath, leaf: DataLike) -> HostOrDeviceArray:
        name = "data" + jax.tree_util.keystr(path)
        floats = validate_float_array(name, leaf)
        if floats.ndim == 0 or len(floats) < 2:
            raise ValueError(f"{name} must have at least 2 rows; got shape {floats.shape}.")
        if is_frame(leaf) or is_series(leaf):
            leaf = convert_frame(name, leaf)
        array = leaf if isinstance(leaf, jax.Array) or not is_concrete(leaf) else np.asarray(leaf)
        if isinstance(array, HostOrDeviceArray) and array.dtype.kind in "biu":
            return floats if np.ma.is_masked(leaf) else array
        return floats

    data = jax.tree.map_with_path(convert_leaf, data, is_leaf=is_array_like)
    lengths = [len(leaf) for leaf in jax.tree.leaves(data)]
    if len(set(lengths)) != 1:
        raise ValueError(
            f"The arrays of data are paired row by row, but have {lengths} rows. For separate "
            "samples, concatenate them and resample with Stratified."
        )
    return data


def check_finite_estimate(estimate: PyTree, data: DataTree) -> None:
    """Raise `ValueError` if `estimate` is not finite and `data` has a value that explains it."""
    if all(np.isfinite(np.asarray(leaf)).all() for leaf in jax.tree.leaves(estimate)):
        return
    for path, leaf in jax.tree.leaves_with_path(data):
        if (is_invalid := ~np.isfinite(np.asarray(leaf))).any():
            index = [int(i) for i in np.unravel_index(is_invalid.argmax(), is_invalid.shape)]
            raise ValueError(
                f"The statistic of the data is not finite, and data{jax.tree_util.keystr(path)}"
                f"{index} is {leaf[tuple(index)]}: drop such rows, or use a statistic that skips "
                "them, such as jnp.nanmean."
            )
