"""Validate a mixture's input on a GPU: one transfer, one program and one read-back.

Invalid input is only detected here. The host checks in `validation` produce the error messages.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxstat._core.numerics.double_word import (
    DoubleWord,
    should_transfer_first,
    split_float64,
    transfer_raw,
)
from jaxstat._core.numerics.systematic_sampling import sample_systematic_indices
from jaxstat._core.tracing import get_device, get_float_dtype, is_concrete
from jaxstat._core.types import HostOrDeviceArray
from jaxstat._core.validation.arrays import WEIGHT_SUM_RANGE, get_value_limit, validate_float_array

# Distinct rows are counted among this many, by comparing all pairs.
NUM_COMPARED_ROWS = 128


class InputSummary(NamedTuple):
    """The results of the checks, over rows with positive weight. Flags are 0 or 1."""

    is_valid: int
    max_missing: int
    """The largest number of NaN in a row."""
    has_unobserved_rows: int
    """Whether a row has only NaN and no label."""
    has_unobserved_columns: int
    has_integer_weights: int
    min_distinct_rows: int
    """A lower bound on the number of distinct rows."""


@dataclasses.dataclass(frozen=True)
class DeviceInput:
    """Valid input on the device, in the working precision."""

    rows: DoubleWord
    weights: HostOrDeviceArray | None
    labels: Array | None
    is_unobserved: Array
    """`(N,)`: the rows that have only NaN and no label."""
    summary: InputSummary


def is_gpu_input(rows: HostOrDeviceArray) -> bool:
    """Whether `rows` are on a GPU, or should be transferred to one before they are checked."""
    if isinstance(rows, np.ndarray):
        return should_transfer_first(rows)
    return is_concrete(rows) and get_device(rows).platform == "gpu"


def load_input(
    rows: HostOrDeviceArray, weights: HostOrDeviceArray | None, labels: object, num_components: int
) -> DeviceInput | None:
    """Transfer and check `(N, D)` rows, which may contain NaN. Return None for invalid input."""
    label_array = None if labels is None else _convert_labels(labels, rows)
    if any(array is not None and array.shape != (len(rows),) for array in (weights, label_array)):
        return None
    dtype = get_float_dtype()
    with jax.enable_x64(), jax.core.eval_context():
        raw_rows, *others = jax.tree.map(transfer_raw, (rows, weights, label_array))
        converted, is_unobserved, packed = _inspect_input(raw_rows, *others, num_components, dtype)
        summary = InputSummary(*np.asarray(packed).tolist())
    if not summary.is_valid:
        return None
    split_rows, device_weights, device_labels = converted
    if split_rows is None:
        split_rows = DoubleWord.split_on_host(raw_rows, dtype)
    elif isinstance(rows, jax.Array):
        # As in `DoubleWord.split`, only host values keep a low part.
        split_rows = DoubleWord(split_rows.high, None)
    return DeviceInput(split_rows, device_weights, device_labels, is_unobserved, summary)


def _convert_labels(labels: object, rows: HostOrDeviceArray) -> HostOrDeviceArray:
    """Keep integer labels as they are, unless they are committed to other devices than `rows`."""
    if type(labels) is np.ndarray and labels.dtype.kind in "iu" and labels.dtype.isnative:
        return labels
    if (
        isinstance(labels, jax.Array)
        and labels.dtype.kind in "iu"
        and (not labels.committed or labels.devices() == {get_device(rows)})
    ):
        return labels
    return validate_float_array("labels", labels)


@functools.partial(jax.jit, static_argnames="dtype")
def _inspect_input(
    rows: Array, weights: Array | None, labels: Array | None, num_components: Array, dtype: np.dtype
) -> tuple[tuple[DoubleWord | None, Array | None, Array | None], Array, Array]:
    """Return the arrays in `dtype`, the mask of unobserved rows and a packed `InputSummary`.

    It must run under `jax.enable_x64`. Rows that have `dtype` already are returned as None, which
    avoids a copy.
    """
    is_used = jnp.ones(len(rows), bool) if weights is None else weights > 0
    is_missing = jnp.isnan(rows)
    num_missing = is_missing.sum(1, dtype=np.int32)
    is_unobserved = num_missing == rows.shape[1]
    is_valid = ~((jnp.abs(rows) >= get_value_limit(dtype)).any(1) & is_used).any()
    has_integer_weights = jnp.asarray(True)
    if weights is not None:
        total, (low, high) = weights.sum(dtype=np.float64), WEIGHT_SUM_RANGE
        is_valid &= (weights >= 0).all() & (low < total) & (total < high)
        has_integer_weights = (weights == jnp.round(weights)).all()
        weights = weights.astype(dtype)
    if labels is not None:
        values = labels.astype(np.float64)
        is_valid &= (values == jnp.clip(jnp.round(values), -1, num_components - 1)).all()
        is_unobserved &= values < 0
        labels = labels.astype(np.int32)
    sample = sample_systematic_indices(None, len(rows), min(len(rows), NUM_COMPARED_ROWS))
    summary = {
        "is_valid": is_valid,
        "max_missing": jnp.where(is_used, num_missing, 0).max(),
        "has_unobserved_rows": is_unobserved.any(),
        "has_unobserved_columns": (is_missing | ~is_used[:, None]).all(0).any(),
        "has_integer_weights": has_integer_weights,
        "min_distinct_rows": _count_distinct(rows[sample], (is_used & ~is_unobserved)[sample]),
    }
    split_rows = None
    if rows.dtype != dtype:
        is_wider = rows.dtype.itemsize > dtype.itemsize
        split_rows = split_float64(rows) if is_wider else DoubleWord(rows.astype(dtype), None)
    packed = jnp.stack([summary[name].astype(np.int32) for name in InputSummary._fields])
    return (split_rows, weights, labels), is_unobserved, packed


def _count_distinct(rows: Array, is_used: Array) -> Array:
    """Count the distinct rows among those in use. NaN equals NaN."""
    keys = jnp.where(jnp.isnan(rows), jnp.inf, rows)
    is_equal = (keys[:, None] == keys[None]).all(2) & is_used[None]
    return (is_used & ~jnp.tril(is_equal, -1).any(1)).sum()
