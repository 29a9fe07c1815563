"""`build_dataset`: the location, scale and resolution of each column of validated rows."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxstat._core.execution import RowPartition, RowSource
from jaxstat._core.numerics import lapack
from jaxstat._core.numerics.double_word import DoubleWord
from jaxstat._core.pytree import replace, tree_where
from jaxstat._core.tracing import get_float_dtype, is_concrete
from jaxstat.mixture._data.dataset import Dataset
from jaxstat.mixture._data.grid_detection import coarsen_to_heaps, find_grid_steps
from jaxstat.mixture._data.validation import ValidatedInput

# Quantiles and linear dependence are estimated from about this many rows.
NUM_SAMPLED_ROWS = 1024
# Rounding errors are bounded by this many epsilons of the scale of a computation.
ROUNDING_ERROR_FACTOR = 16
# The standard deviation of a constant or dependent column, as a fraction of its IQR.
RIDGE_FRACTION = 1e-3
# The minimum standard deviation is the smallest gap between values over this divisor.
MIN_STD_DIVISOR = 10_000
# A discrete column has at most this many grid steps between its quartiles. On a finer grid, a
# component at a single value is degenerate.
MAX_DISCRETE_STEPS = 256


@dataclasses.dataclass(frozen=True)
class _InputProperties:
    """What the host knows of the rows; a static argument."""

    dim: int
    num_labels: int
    max_missing_per_row: int
    input_epsilon: float
    platform: str


class _Extremes(NamedTuple):
    """The values that are reduced over the rows by a maximum."""

    max_distance: Array
    inverse_min_distance: Array
    """The reciprocal of the smallest positive distance from the median."""
    has_invalid_row: Array
    has_fractional_weight: Array
    labeled_components: Array | None


def build_dataset(validated: ValidatedInput) -> Dataset:
    """Transfer or partition the rows, and compute their column statistics."""
    rows, executor = validated.rows, validated.executor
    input_epsilon = np.finfo(np.float32 if rows.dtype == np.float32 else np.float64).eps
    properties = _InputProperties(
        dim=rows.shape[1],
        num_labels=0 if validated.labels is None else validated.num_labels,
        max_missing_per_row=validated.max_missing_per_row,
        input_epsilon=float(max(input_epsilon, jnp.finfo(get_float_dtype()).eps ** 2)),
        platform=executor.get_device(rows).platform,
    )
    if validated.partitioner.is_partitioned:
        source = validated.partitioner.partition_rows((rows,), validated.labels, validated.weights)
        dataset = executor.run(_compute_column_statistics, source, properties=properties)
        dataset = replace(dataset, source=source)
    else:
        dataset = _build_in_memory(*validated.get_device_arrays(), properties=properties)
    if is_concrete(dataset.iqr, validated.weights) and isinstance(rows, np.ndarray):
        _check_resolution(validated, dataset)
    return dataset


def _check_resolution(validated: ValidatedInput, dataset: Dataset) -> None:
    """Raise `ValueError` if a column varies by less than the working precision can represent."""
    limits = jnp.finfo(get_float_dtype())
    iqr, is_constant = jax.device_get((dataset.iqr, dataset.is_constant))
    for column in np.flatnonzero((iqr < limits.tiny / limits.eps) | is_constant):
        local_extremes = [
            extremum.reduce(rows[:, column].astype(float), initial=np.nan)
            for rows in validated.iterate_used_rows()
            for extremum in (np.fmin, np.fmax)
        ]
        extremes = np.concatenate(validated.partitioner.all_gather(local_extremes))
        minimum = np.fmin.reduce(extremes)
        if (width := np.fmax.reduce(extremes) - minimum) > 0:
            raise ValueError(
                f"Column {column} of x varies by {width:.3g} around {minimum:.3g}, "
                f"too little for {get_float_dtype()}: shift or rescale it."
            )


@functools.partial(jax.jit, static_argnames="properties")
def _build_in_memory(
    rows: DoubleWord, labels: Array | None, weights: Array | None, properties: _InputProperties
) -> Dataset:
    weights = None if weights is None else weights.astype(rows.high.dtype)
    partition = RowPartition((jax.tree.map(jnp.transpose, rows),), labels, weights)
    get_rows = _make_imputer(partition, properties)
    dataset, filled_rows = _summarize(partition, get_rows, properties), get_rows(partition)
    if weights is not None:
        filled_rows = dataset.mask_unused_rows(filled_rows, partition.get_used_mask())
    if not properties.max_missing_per_row:
        return replace(dataset, source=RowPartition((filled_rows, labels, None), None, weights))
    is_missing = jnp.isnan(partition.tables[0].high)
    source = RowPartition((filled_rows, labels, ~is_missing), None, weights)
    order = jnp.argsort(is_missing.sum(0))
    dataset = replace(dataset, source=source).take_rows(order)
    return replace(dataset, source=replace(dataset.source, metadata=order))


@functools.partial(jax.jit, static_argnames="properties")
def _compute_column_statistics(source: RowSource, properties: _InputProperties) -> Dataset:
    return _summarize(source, _make_imputer(source, properties), properties)


def _get_sample_size(source: RowSource, dim: int) -> int:
    return min(source.num_rows, max(NUM_SAMPLED_ROWS, 4 * dim))


def _summarize(
    source: RowSource,
    get_rows: Callable[[RowPartition], DoubleWord],
    properties: _InputProperties,
) -> Dataset:
    """Return a dataset without rows."""
    dtype, sample_size = get_float_dtype(), _get_sample_size(source, properties.dim)
    limits, epsilon = jnp.finfo(dtype), properties.input_epsilon

    def get_values(partition: RowPartition) -> DoubleWord:
        return lax.stop_gradient(get_rows(partition))

    def get_distances(partition: RowPartition) -> Array:
        return jnp.abs(get_values(partition) - median[:, None])

    sample = source.sample(get_values, _mark_used if source.is_weighted else None, sample_size)
    leaves, structure = jax.tree.flatten(sample)
    ordered = jax.tree.unflatten(structure, lax.sort(leaves, num_keys=len(leaves)))
    median = ordered[:, sample_size // 2].with_low_part()
    extremes = source.max(
        lambda partition: _find_extremes(partition, get_distances(partition), properties.num_labels)
    )
    max_distance, inverse_min_distance = extremes.max_distance, extremes.inverse_min_distance
    sample_iqr = ordered[:, 3 * sample_size // 4] - ordered[:, sample_size // 4]
    is_constant = max_distance == 0
    iqr = jnp.where(sample_iqr > 0, sample_iqr, jnp.where(is_constant, 1, max_distance))
    gaps = ordered[:, 1:] - ordered[:, :-1]
    min_gap = jnp.minimum(jnp.where(gaps > 0, gaps, jnp.inf).min(1, initial=jnp.inf), iqr)
    min_std = jnp.maximum(min_gap / MIN_STD_DIVISOR, limits.eps**2 * iqr)
    min_std = jnp.maximum(min_std, limits.tiny / limits.eps)

    total_weight = effective_num_rows = num_used = jnp.asarray(source.num_rows, dtype)
    if source.is_weighted:
        weight_sum, num_used = source.sum(
            lambda rows: (DoubleWord(rows.weights.sum(), None), rows.get_used_mask().sum())
        )
        total_weight = weight_sum.rounded()
        effective_num_rows = lax.stop_gradient(jnp.maximum(total_weight, num_used))

    min_distance = jnp.where(inverse_min_distance > 0, 1 / inverse_min_distance, 0)
    steps = find_grid_steps(
        source,
        lambda partition: jnp.where(partition.get_used_mask()[None], get_distances(partition), 0),
        jnp.concatenate([gaps, min_distance[:, None]], 1),
        2 * epsilon * (jnp.abs(median.high) + iqr),
    )
    steps = coarsen_to_heaps(steps, ordered, num_used)
    is_discrete = MAX_DISCRETE_STEPS * steps >= sample_iqr
    rounding_error = 2 * ROUNDING_ERROR_FACTOR * limits.eps * max_distance
    rounding_error += ROUNDING_ERROR_FACTOR * epsilon * (jnp.abs(median.high) + max_distance)

    has_complete_rows: Array | bool = True
    if properties.max_missing_per_row:
        sample = source.sample(get_values, _mark_complete, sample_size)
        num_complete = source.sum(lambda partition: _mark_complete(partition).sum())
        has_complete_rows = num_complete > 2 * properties.dim + 4
    is_dependent = _find_dependent_columns(sample, iqr, is_constant, epsilon) & has_complete_rows
    return Dataset(
        source=None,
        total_weight=total_weight,
        effective_num_rows=effective_num_rows,
        median=median,
        iqr=iqr,
        max_abs_deviation=max_distance,
        grid_step=jnp.where(is_discrete, steps, 0),
        min_std=jnp.maximum(min_std, jnp.where(is_discrete, 0, steps / math.sqrt(12))),
        ridge_std=jnp.maximum(RIDGE_FRACTION * iqr, jnp.where(is_constant, 0, rounding_error)),
        is_constant=is_constant,
        is_dependent=is_constant | is_dependent,
        is_finite=~extremes.has_invalid_row,
        has_integer_weights=~extremes.has_fractional_weight,
        labeled_components=extremes.labeled_components,
        max_missing_per_row=properties.max_missing_per_row,
        input_epsilon=epsilon,
        platform=properties.platform,
    )


def _find_extremes(partition: RowPartition, distances: Array, num_labels: int) -> _Extremes:
    is_invalid, has_fractional_weight = ~jnp.isfinite(distances).all(0), jnp.asarray(False)
    if (weights := partition.weights) is not None:
        distances = jnp.where(partition.get_used_mask()[None], distances, 0)
        is_invalid = is_invalid & partition.get_used_mask() | ~(weights >= 0)
        has_fractional_weight = (weights != jnp.round(weights)).any()
    labeled_components = None
    if num_labels:
        has_label = partition.metadata[None] == np.arange(num_labels)[:, None]
        labeled_components = (has_label & partition.get_used_mask()[None]).any(1)
    return _Extremes(
        distances.max(1),
        1 / jnp.where(distances > 0, distances, jnp.inf).min(1),
        is_invalid.any(),
        has_fractional_weight,
        labeled_components,
    )


def _mark_used(partition: RowPartition) -> Array:
    return partition.get_used_mask().astype(int)


def _mark_complete(partition: RowPartition) -> Array:
    return (~jnp.isnan(partition.tables[0].high).any(0) & partition.get_used_mask()).astype(int)


def _make_imputer(
    source: RowSource, properties: _InputProperties
) -> Callable[[RowPartition], DoubleWord]:
    """Return a hot-deck imputation, which preserves each column's quantiles and resolution."""
    if not properties.max_missing_per_row:
        return lambda partition: partition.tables[0]
    num_donors = _get_sample_size(source, properties.dim)

    def sample_column(column: Array) -> DoubleWord:
        def mark_observed(partition: RowPartition) -> Array:
            is_observed = ~jnp.isnan(partition.tables[0].high[column])
            return (is_observed & partition.get_used_mask()).astype(int)

        return source.sample(
            lambda rows: lax.stop_gradient(rows.tables[0])[column], mark_observed, num_donors
        )

    permutation = np.random.default_rng(0).permutation(num_donors)
    donors = jax.vmap(sample_column)(jnp.arange(properties.dim))[:, permutation]

    def impute(partition: RowPartition) -> DoubleWord:
        rows, donor_indices = partition.tables[0], partition.get_row_indices() % num_donors
        return tree_where(~jnp.isnan(rows.high), rows, donors[:, donor_indices])

    return impute


def _find_dependent_columns(
    sample: DoubleWord, iqr: Array, is_constant: Array, input_epsilon: float
) -> Array:
    """Find the columns whose differences between rows are linear in those of earlier columns.

    Each difference is scaled by its own rounding error, so neither an outlier nor distant
    collinear clusters can mask the variation within clusters.
    """
    dim, sample_size = sample.high.shape
    if dim == 1:
        return is_constant
    shifted = sample[:, np.roll(np.arange(sample_size), 1)]
    shuffled = sample[:, np.random.default_rng(0).permutation(sample_size)]
    differences = jnp.concatenate([sample - shifted, sample - shuffled], 1) / iqr[:, None]
    magnitudes = jnp.abs(jnp.tile(sample.high, (1, 2))) / iqr[:, None]
    errors = ROUNDING_ERROR_FACTOR * jnp.finfo(differences.dtype).eps * jnp.abs(differences).max(0)
    errors += input_epsilon * jnp.where(is_constant[:, None], 0, magnitudes).sum(0)
    scaled = jnp.pad(differences / jnp.where(errors > 0, errors, 1)[None], ((0, 0), (0, dim)))
    residuals = jnp.abs(jnp.diagonal(lapack.qr(scaled.T, mode="r")))
    return (residuals**2 < 2 * sample_size) & (residuals < jnp.linalg.norm(scaled, axis=1) / 100)
