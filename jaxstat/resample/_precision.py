"""Whether float32 is accurate enough for a statistic of given data."""

import jax
import numpy as np
from jaxtyping import PyTree

from jaxstat._core.types import HostOrDeviceArray
from jaxstat.resample._quantile import median
from jaxstat.resample._result import BootstrapResult, flatten_to_float64
from jaxstat.resample._statistic_adapter import (
    UNSUPPORTED_INPUT_ERRORS,
    DataTree,
    Statistic,
    compute_estimate,
)

EPSILON = float(np.finfo(np.float32).eps)
# The largest spacing of float32 values at a column's mean, as a fraction of its standard error.
MAX_SPACING = 0.02
# The largest rounding error of an estimate, as a fraction of its standard error.
MAX_ERROR = 0.005
MAX_SAMPLE_ROWS = 512
# A statistic of more equations, such as a model fit, is too slow to compile a second time.
MAX_REFERENCE_EQUATIONS = 500


def requires_float64(data: DataTree) -> bool:
    """Whether float32 cannot resolve a column's mean, or overflows or underflows its squares."""
    for leaf in jax.tree.leaves(data):
        if leaf.size == 0:
            continue
        rows = _sample_rows(leaf)
        rows = np.sort(np.where(np.isfinite(rows), rows, np.nan), 0)
        max_ranks = np.maximum((~np.isnan(rows)).sum(0) - 1, 0)
        ranks = max_ranks * [[0], [1], [3], [4]] // 4
        minimum, lower_quartile, upper_quartile, maximum = np.take_along_axis(rows, ranks, 0)
        scale = np.where(
            upper_quartile > lower_quartile, upper_quartile - lower_quartile, maximum - minimum
        )
        magnitude = np.maximum(np.abs(lower_quartile), np.abs(upper_quartile))
        is_unresolved = EPSILON * magnitude > MAX_SPACING * scale / np.sqrt(len(leaf))
        is_extreme = (np.maximum(-minimum, maximum) > 1e8) | ((scale > 0) & (scale < 1e-8))
        if (is_unresolved & (scale > 0) | is_extreme).any():
            return True
    return False


def is_accurate(
    result: BootstrapResult, statistic: Statistic, data: PyTree[HostOrDeviceArray]
) -> bool:
    """Whether the rounding error of a float32 `result` is small against its standard error."""
    # The median selects values column by column, which `requires_float64` has checked.
    is_median = statistic.function.value is median
    if is_median or all(leaf.dtype.itemsize < 8 for leaf in jax.tree.leaves(data)):
        return True
    reference = _compute_reference(statistic, data)
    if reference is None:
        return not _has_unresolved_combination(data)
    estimate, standard_error, expected = map(
        flatten_to_float64, (result.estimate, result.standard_error, reference)
    )
    with np.errstate(invalid="ignore"):
        tolerance = np.where(
            standard_error > 0, MAX_ERROR * standard_error, 4 * EPSILON * abs(expected)
        )
        return bool(((abs(estimate - expected) <= tolerance) | ~np.isfinite(expected)).all())


def _compute_reference(
    statistic: Statistic, data: PyTree[HostOrDeviceArray]
) -> PyTree[HostOrDeviceArray] | None:
    """Return the estimate in float64, or None if it is expensive or not comparable."""
    primitive_counts = statistic.function.primitive_counts
    # Callbacks have side effects, and random draws depend on the dtype.
    is_comparable = not any(
        name.startswith(("random", "debug")) or "callback" in name for name in primitive_counts
    )
    if primitive_counts.total() > MAX_REFERENCE_EQUATIONS or not is_comparable:
        return None
    with jax.enable_x64():
        try:
            return compute_estimate(statistic, data)
        except UNSUPPORTED_INPUT_ERRORS:  # The statistic requires float32.
            return None


def _has_unresolved_combination(data: DataTree) -> bool:
    """Whether float32 cannot resolve a linear combination of the columns, such as end - start."""
    leaves = jax.tree.leaves(data)
    if sum(leaf.size for leaf in leaves) == len(leaves[0]):
        return False
    rows = np.hstack([_sample_rows(leaf) for leaf in leaves])
    rows = rows[:, np.isfinite(rows).any(0)]
    rows = rows[(np.abs(rows) < np.finfo(np.float32).max).all(1)]
    if min(rows.shape) < 2:
        return False
    magnitudes = np.maximum(np.abs(rows).max(0), np.finfo(float).tiny)
    errors = (rows.astype(np.float32) - rows) / magnitudes
    _, norms, directions = np.linalg.svd((rows - rows[0]) / magnitudes, full_matrices=False)
    # An exact linear dependence has nothing to resolve.
    is_varying = norms > 1e-14 * np.sqrt(rows.size)
    error_norms = np.linalg.norm((errors - errors[0]) @ directions.T, axis=0)
    return bool((is_varying & (error_norms > MAX_ERROR * norms)).any())


def _sample_rows(leaf: HostOrDeviceArray) -> np.ndarray:
    """Return at most `MAX_SAMPLE_ROWS` evenly spaced rows, as a float64 matrix."""
    step = -(-len(leaf) // MAX_SAMPLE_ROWS)
    if isinstance(leaf, jax.Array):
        with jax.ensure_compile_time_eval():
            leaf, step = leaf[::step], 1
    rows = np.asarray(leaf[::step] if step > 1 else leaf, np.float64)
    return rows.reshape(len(rows), rows[0].size)
