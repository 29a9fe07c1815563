"""The dtype in which integer data reaches a statistic."""

import contextlib
from collections.abc import Callable

import jax
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import PyTree

from jaxstat._core.tracing import is_concrete
from jaxstat._core.types import HostOrDeviceArray
from jaxstat._core.validation.arrays import validate_float_array
from jaxstat.resample._statistic_adapter import (
    UNSUPPORTED_INPUT_ERRORS,
    DataTree,
    Statistic,
    compute_estimate,
)

MAX_EXACT_INTEGER = 2**53
# Below this range relative to their magnitude, float64 may not resolve the mean of integers.
MIN_RELATIVE_RANGE = 2.0**-30
TOLERANCE = 1e-6


def call_on_floats[T](
    function: Callable[[DataTree], T], data: DataTree, keep_large_integers: bool
) -> T:
    """Call `function` with integers as floats, which do not overflow, unless they are indices.

    Args:
        keep_large_integers: whether to leave integers beyond 2⁵³ to `convert_large_integers`.
    """
    leaves, structure = jax.tree.flatten(data)
    floats = [
        leaf if keep_large_integers and _is_large(leaf) else validate_float_array("data", leaf)
        for leaf in leaves
    ]
    integer_indices = [i for i, leaf in enumerate(leaves) if leaf.dtype.kind != "f"]
    try:
        return function(jax.tree.unflatten(structure, floats))
    except UNSUPPORTED_INPUT_ERRORS:
        if not integer_indices:
            raise
    leaves = [v.astype(np.int32) if v.dtype.kind in "iu" and v.itemsize < 4 else v for v in leaves]
    for i in integer_indices:
        candidate = [*leaves[:i], floats[i], *leaves[i + 1 :]]
        with contextlib.suppress(*UNSUPPORTED_INPUT_ERRORS):
            jax.eval_shape(function, jax.tree.unflatten(structure, candidate))
            leaves = candidate
    return function(jax.tree.unflatten(structure, leaves))


def convert_large_integers(
    statistic: Statistic, data: DataTree
) -> tuple[DataTree, DataTree | None]:
    """Represent integers beyond 2⁵³, such as nanosecond timestamps, as exactly as possible.

    Returns:
        The data, and the offsets to add to the statistic if the data has been shifted.
    """
    leaves, structure = jax.tree.flatten(data)
    large_leaves = {i: np.asarray(leaf) for i, leaf in enumerate(leaves) if _is_large(leaf)}
    if not large_leaves:
        return data, None

    def convert(function: Callable[[np.ndarray], np.ndarray]) -> DataTree:
        converted = [
            function(large_leaves[i]) if i in large_leaves else leaf
            for i, leaf in enumerate(leaves)
        ]
        return jax.tree.unflatten(structure, converted)

    def evaluate(function: Callable[[np.ndarray], np.ndarray]) -> DataTree:
        converted = convert(function)
        return jax.device_get(compute_estimate(statistic.refresh_cache_key(converted), converted))

    def shift_and_round(values: np.ndarray) -> np.ndarray:
        """Return values that both dtypes represent, away from any threshold in the statistic."""
        return np.where(_find_large_columns(values), values - 2**40, values).astype(float)

    try:
        float_estimate = evaluate(shift_and_round)
    except UNSUPPORTED_INPUT_ERRORS:
        return data, None

    large_columns = [values[:, _find_large_columns(values)] for values in large_leaves.values()]
    minimum, maximum = (
        min(int(v.min()) for v in large_columns),
        max(int(v.max()) for v in large_columns),
    )
    if maximum - minimum < MIN_RELATIVE_RANGE * abs(minimum):
        offsets = _find_output_offsets(evaluate, minimum, maximum - minimum)
        if offsets is not None:
            return convert(lambda values: _subtract_origin(values, minimum)), offsets

    # The results differ only if the integers overflow.
    with contextlib.suppress(*UNSUPPORTED_INPUT_ERRORS), np.errstate(invalid="ignore"):
        integer_estimate = evaluate(lambda values: shift_and_round(values).astype(values.dtype))
        if _are_all_close(integer_estimate, float_estimate, float_estimate):
            return data, None
    return convert(lambda values: values.astype(float)), None


def _find_output_offsets(evaluate: Callable, origin: int, value_range: int) -> DataTree | None:
    """Return each output's change when `origin` is added to the data, if it is 0 or `origin`.

    The test stretches every second row away from `origin`, so that float64 resolves the data at
    both locations. The other rows keep their values, which reveals any threshold on those.
    """
    factor = 2.0 ** np.floor(np.log2(abs(origin) / 2**12 / max(value_range, 1)))

    def evaluate_scaled(rows: slice, location: int) -> DataTree:
        def scale_residuals(values: np.ndarray) -> np.ndarray:
            is_large, residuals = _find_large_columns(values), _subtract_origin(values, origin)
            residuals[rows] *= np.where(is_large, factor, 1)
            return residuals + float(location) * is_large

        return evaluate(scale_residuals)

    scale, halves = evaluate_scaled(np.s_[:], 0), (np.s_[::2], np.s_[1::2])
    changes = [
        jax.tree.map(np.subtract, evaluate_scaled(rows, origin), evaluate_scaled(rows, 0))
        for rows in halves
    ]
    offsets = jax.tree.map(
        lambda change, scale: np.where(abs(change) <= TOLERANCE * abs(scale), 0, float(origin)),
        changes[0],
        scale,
    )
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(changes)):
        return None
    return offsets if all(_are_all_close(change, offsets, scale) for change in changes) else None


def _are_all_close(first: PyTree[ArrayLike], second: DataTree, scale: DataTree) -> bool:
    leaves = zip(*map(jax.tree.leaves, (first, second, scale)), strict=True)
    return all(
        np.allclose(a, b, 0, TOLERANCE * np.nan_to_num(abs(magnitude)), equal_nan=True)
        for a, b, magnitude in leaves
    )


def _subtract_origin(values: np.ndarray, origin: int) -> np.ndarray:
    return np.where(_find_large_columns(values), values - origin, values).astype(float)


def _find_large_columns(values: np.ndarray) -> np.ndarray | np.bool_:
    return (values.max(0) > MAX_EXACT_INTEGER) | (values.min(0) < -MAX_EXACT_INTEGER)


def _is_large(leaf: HostOrDeviceArray) -> bool:
    is_int64 = leaf.dtype.kind in "iu" and leaf.dtype.itemsize == 8
    return is_int64 and is_concrete(leaf) and bool(_find_large_columns(np.asarray(leaf)).any())
