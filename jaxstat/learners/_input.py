"""Transfer validated rows to the device, with the extra precision that a learner requires."""

import numbers

import jax
import numpy as np
from jaxtyping import PyTree

from jaxstat._core.numerics.double_word import DoubleWord
from jaxstat._core.numerics.float64 import ExactDoubleWord
from jaxstat._core.types import HostOrDeviceArray
from jaxstat._core.validation.frames import is_frame, is_series

ColumnFlags = bool | tuple[bool, ...]
"""One flag for all columns, or one for each."""


def combine_flags(flags: np.ndarray) -> ColumnFlags:
    """Return `(D,)` flags as a hashable value; as one flag if they are all equal."""
    return bool(flags[0]) if flags.all() or not flags.any() else tuple(flags.tolist())


def count_columns(array: HostOrDeviceArray) -> int:
    """Return D of `(N, D)` rows, and 1 for any other shape."""
    return array.shape[1] if array.ndim == 2 else 1


def transfer_rows(
    x: object, rows: HostOrDeviceArray, requires_exact_rows: bool, allows_nan: ColumnFlags
) -> DoubleWord:
    """Transfer `(N, D)` rows, which were converted from `x`, as `(D, N)`.

    Args:
        allows_nan: true for the columns that are only compared, and never enter arithmetic.
    """
    if not isinstance(rows, np.ndarray) or rows.dtype != np.float64:
        return DoubleWord.split(rows.T)
    remainder = _compute_remainder(x, rows) if allows_nan else None
    if not requires_exact_rows and remainder is None:
        return DoubleWord.split(rows.T)
    return ExactDoubleWord.from_host(rows.T, remainder, has_low=allows_nan is not True)


def _compute_remainder(x: PyTree, rows: np.ndarray) -> np.ndarray | None:
    """Return `(x - rows).T`, or None if it is zero. Float64 rounds integers above 2⁵³."""
    if isinstance(x, jax.Array) or (isinstance(x, np.ndarray) and x.dtype.kind in "bf"):
        return None
    if not max(np.fmax.reduce(rows, None), -np.fmin.reduce(rows, None)) >= 2.0**53:
        return None
    if not is_frame(x) and not is_series(x):
        x = np.asarray(x, None if isinstance(x, np.ndarray) else object).reshape(rows.shape)
    remainder = np.zeros(rows.shape[::-1], np.float32)
    is_large = (np.abs(rows) >= 2.0**53) & (np.abs(rows) <= 2.0**64)
    for index in np.flatnonzero(is_large.any(0)).tolist():
        column = x if is_series(x) else getattr(x, "iloc", x)[:, index]
        mask = is_large[:, index]
        if "float" in str(column.dtype).lower():
            continue
        values, rounded = np.asarray(column)[mask], rows[mask, index]
        if values.dtype.kind in "iu":
            # The difference is under 2048, so the last 12 bits give it without overflow.
            difference = (values & 4095) - rounded % 4096
            remainder[index, mask] = (difference + 2048) % 4096 - 2048
        else:  # NumPy converts an integer column with missing values to floats.
            items = np.fromiter(column, object)[mask]
            remainder[index, mask] = [
                int(item) - int(value) if isinstance(item, numbers.Integral) else 0
                for item, value in zip(items, rounded, strict=True)
            ]
    return remainder if remainder.any() else None
