"""Conversion of user input to arrays, with errors that name the invalid value."""

from collections.abc import Callable

import jax
import numpy as np

from jaxstat._core.tracing import get_float_dtype, is_concrete, is_on_host, to_device
from jaxstat._core.types import HostOrDeviceArray
from jaxstat._core.validation.frames import (
    ColumnNames,
    convert_frame,
    find_non_numeric,
    get_column_names,
    is_frame,
    is_series,
)

MAX_SLICE_VALUES = 2**22
# The sum of `sample_weight` must lie strictly between these.
WEIGHT_SUM_RANGE = 1e-15, 1e20


def make_row_slices(array: HostOrDeviceArray, num_values: int | None = None) -> list[slice]:
    """Return slices of the rows with about `num_values` values each, to bound host memory."""
    num_rows = max(1, (num_values or MAX_SLICE_VALUES) * len(array) // array.size)
    return [slice(start, start + num_rows) for start in range(0, len(array), num_rows)]


def check_values(
    name: str,
    values: HostOrDeviceArray,
    is_valid: Callable,
    requirement: str,
    first_row: int = 0,
    column_names: ColumnNames | None = None,
) -> None:
    """Raise `ValueError` at the first index where `is_valid` is false. Traced values pass.

    Rows in the message are counted from `first_row`.
    """
    if not is_concrete(values):
        return
    values = np.asarray(values)
    with np.errstate(invalid="ignore", over="ignore"):
        mask = np.asarray(is_valid(values))
    if not mask.all():
        index = np.unravel_index(np.argmin(mask), mask.shape)
        indices = [int(first_row + index[0]), *map(int, index[1:])] if index else ""
        location = f"[{indices[0]}, {column_names[index[1]]!r}]" if column_names else indices
        raise ValueError(f"{name}{location} is {values[index]}, but must be {requirement}.")


def validate_float_array(name: str, value: object) -> HostOrDeviceArray:
    """Return `value` as floats. Host data stays on the host, in float64 unless it is float32."""
    if not isinstance(value, jax.Array) and not is_concrete(value):
        value = jax.numpy.asarray(value)
    if isinstance(value, jax.Array) and is_concrete(value) and any(jax.typeof(value).sharding.spec):
        value = np.asarray(value)  # Its type refers to the axes of the user's mesh.
    if isinstance(value, jax.Array) and value.dtype.kind != "c":
        if value.dtype in (np.float32, np.float64):
            return value
        if not is_concrete(value):
            return value.astype(get_float_dtype())
    if is_frame(value) or is_series(value):
        value = convert_frame(name, value)
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} must have rows of one length.") from error
    if array.dtype.kind in "cmM":
        raise ValueError(f"{name} contains {array.dtype} values; convert them to real numbers.")
    if array.dtype.kind == "O" and hasattr(value, "isna"):
        array = np.where(value.isna(), np.nan, array)
    if array.dtype.kind in "OSUT":
        array = _convert_objects(name, array)
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        array = np.where(np.ma.getmaskarray(value), np.nan, array)
    return array if array.dtype == np.float32 else array.astype(np.float64, copy=False)


def _convert_objects(name: str, array: np.ndarray) -> np.ndarray:
    try:
        return array.astype(np.float64)
    except (TypeError, ValueError):
        index, item = find_non_numeric(array)
        location = f" at {list(index)}" if index else ""
        raise ValueError(
            f"{name} must be numeric, but contains {item}{location}; drop or encode it."
        ) from None


def validate_at_least_1d(name: str, value: object) -> HostOrDeviceArray:
    """Return `value` as floats, in which a scalar becomes one row."""
    array = validate_float_array(name, value)
    return array if array.ndim else array.reshape(1)


def validate_positive(name: str, value: object) -> HostOrDeviceArray:
    """Return `value` as an array of positive, finite floats."""
    array = validate_float_array(name, value)
    check_values(name, array, lambda a: (a > 0) & np.isfinite(a), "positive and finite")
    return array


def validate_hyperparameter(name: str, value: object, max_ndim: int = 0) -> jax.Array:
    """Return `value` as a positive device array with at most `max_ndim` axes."""
    array = validate_positive(name, value)
    if array.ndim > max_ndim:
        expected = "one number or a 1-D array" if max_ndim else "one number"
        raise ValueError(f"{name} must be {expected}, but has shape {array.shape}.")
    return to_device(array)


def validate_scalar(
    name: str, value: object, is_valid: Callable, requirement: str
) -> HostOrDeviceArray:
    """Return `value` as a scalar array for which `is_valid` holds."""
    array = validate_float_array(name, value)
    if array.ndim:
        raise ValueError(f"{name} must be one number, but has shape {array.shape}.")
    check_values(name, array, is_valid, requirement)
    return array


def validate_level(level: object) -> HostOrDeviceArray:
    """Return the coverage probability of an interval."""
    return validate_scalar("level", level, lambda p: (p > 0) & (p < 1), "between 0 and 1")


def validate_sample_weight(
    sample_weight: object, num_rows: int, allow_none_used: bool = False
) -> HostOrDeviceArray | None:
    """Return the `(N,)` row weights, or None if `sample_weight` is None."""
    if sample_weight is None:
        return None
    weights = validate_float_array("sample_weight", sample_weight)
    if weights.shape != (num_rows,):
        raise ValueError(
            f"sample_weight has shape {weights.shape}, but x has {num_rows} rows: "
            "give one weight per row."
        )
    check_values(
        "sample_weight", weights, lambda w: (w >= 0) & np.isfinite(w), "finite and not negative"
    )
    if is_concrete(weights) and not allow_none_used:
        total = np.asarray(weights).sum(dtype=np.float64)
        if total == 0:
            raise ValueError("sample_weight is zero everywhere, which leaves no rows.")
        if not WEIGHT_SUM_RANGE[0] < total < WEIGHT_SUM_RANGE[1]:
            raise ValueError(f"sample_weight sums to {total:.3g}; rescale it to sum nearer to 1.")
    return weights


def fill_unused_rows(
    values: HostOrDeviceArray, weights: HostOrDeviceArray | None, fill: int
) -> HostOrDeviceArray:
    """Replace the rows of weight zero by `fill`, so that they are neither checked nor used."""
    if weights is None:
        return values
    xp = np if is_concrete(values, weights) else jax.numpy
    return xp.where((weights > 0).reshape(-1, *(1,) * (values.ndim - 1)), values, fill)


def validate_mean_and_matrix(
    mean: object, name: str, matrix: object
) -> tuple[HostOrDeviceArray, HostOrDeviceArray]:
    """Return a `(D,)` mean and a `(D, D)` matrix. A scalar matrix is a multiple of the identity."""
    mean, matrix = validate_float_array("mean", mean), validate_float_array(name, matrix)
    if matrix.ndim == 0:
        matrix = matrix * np.eye(mean.size, dtype=matrix.dtype)
    if mean.ndim > 1 or matrix.shape != (mean.size, mean.size):
        raise ValueError(
            f"mean and {name} must have shapes (D,) and (D, D), but have {mean.shape} and "
            f"{matrix.shape}."
        )
    check_values("mean", mean, np.isfinite, "finite")
    return mean.reshape(-1), matrix


def get_value_limit(dtype: np.dtype) -> np.floating:
    """Return the bound on data below which differences are finite in `dtype`."""
    return np.finfo(dtype).max / 4


def validate_data(
    x: object,
    sample_weight: object = None,
    name: str = "x",
    allow_none_used: bool = False,
    allow_nan: bool | tuple[bool, ...] = False,
    in_place: bool = False,
    allow_scalar: bool = False,
    allow_large: bool | tuple[bool, ...] = False,
    column_names: ColumnNames | None = None,
) -> tuple[HostOrDeviceArray, HostOrDeviceArray | None]:
    """Return `x` as `(N, D)`, and its weights. Rows of weight zero may contain any values.

    `in_place` keeps the dtype of a real array, so that it is not copied. `allow_large` admits any
    finite value. It and `allow_nan` may have one flag per column.
    """
    is_real_array = isinstance(x, np.ndarray) and x.dtype.kind in "biuf" and not np.ma.is_masked(x)
    rows = np.asarray(x) if in_place and is_real_array else validate_float_array(name, x)
    rows = rows.reshape(1) if allow_scalar and not rows.ndim else rows
    if rows.ndim not in (1, 2):
        raise ValueError(f"{name} must be (rows, columns) or (rows,), but has shape {rows.shape}.")
    if rows.size == 0:
        raise ValueError(f"{name} has no {'columns' if len(rows) else 'rows'}: shape {rows.shape}.")
    weights = validate_sample_weight(sample_weight, len(rows), allow_none_used)
    limit = np.float32(np.inf) if allow_large is True else get_value_limit(get_float_dtype())
    if is_concrete(rows, weights) and not _is_within_limit(rows, limit, allow_nan is True):
        bound = "" if allow_large is True else f" in {get_float_dtype()} (within ±{limit:.2g})"
        requirement = (
            f"finite{bound}, not {'' if allow_nan is True else 'NaN (missing) or '}infinite: "
            "drop the row or give it sample_weight 0"
        )
        limits, names = np.where(allow_large, np.inf, limit), column_names or get_column_names(x)
        for row_slice in make_row_slices(values := np.asarray(rows)):
            is_unused = False if weights is None else np.asarray(weights)[row_slice] == 0

            def is_valid(block: np.ndarray, is_unused: bool | np.ndarray = is_unused) -> np.ndarray:
                return (((np.abs(block) < limits) | (allow_nan & np.isnan(block))).T | is_unused).T

            check_values(name, values[row_slice], is_valid, requirement, row_slice.start, names)
    return rows.reshape(len(rows), -1), weights


@jax.jit
def _has_invalid_value(rows: jax.Array, limit: jax.Array, allow_nan: jax.Array) -> jax.Array:
    return ((abs(rows) >= limit) | (jax.numpy.isnan(rows) & ~allow_nan)).any()


def _is_within_limit(rows: HostOrDeviceArray, limit: np.floating, allow_nan: bool) -> bool:
    """A fast sufficient check: if it returns False, the values must be checked one by one."""
    # Copying from an accelerator would cost more than many steps of a fit.
    if isinstance(rows, jax.Array) and not is_on_host(rows):
        with jax.core.eval_context():
            return not _has_invalid_value(rows, limit, allow_nan)
    rows = np.asarray(rows)
    return bool(-limit < rows.min() and rows.max() < limit)


def downcast_array(name: str, values: np.ndarray) -> jax.Array:
    """Transfer `values` to the device, or raise if 32 bits cannot resolve them."""
    if values.dtype.kind in "iuf" and values.size:
        with np.errstate(all="ignore"):
            columns = values.reshape(len(values) if values.ndim else 1, -1)
            errors = np.abs(columns.astype(jax.dtypes.canonicalize_dtype(values.dtype)) - columns)
            tolerance = 0 if values.dtype.kind != "f" else np.ptp(columns, 0) / 100
        # A column that is constant, up to float64's own rounding, has no variation to lose.
        is_varying = (values.dtype.kind != "f") | (tolerance > 1e-14 * np.abs(columns[0]))
        if ((errors > tolerance) & is_varying).any():
            raise ValueError(
                f"{name} contains values such as {columns.flat[np.nanargmax(errors)]} that 32 bits "
                "cannot resolve: center or rescale them, or turn on jax_enable_x64."
            )
    return jax.device_put(values.copy())
