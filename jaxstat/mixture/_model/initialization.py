"""Dispersed starting models for EM and for chains, and the subsample that they are drawn from."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxstat._core.execution import Executor, derive_item_keys, map_items
from jaxstat._core.numerics.linalg import MAX_WHITENED_DISTANCE
from jaxstat._core.pytree import count_bytes, replace
from jaxstat.mixture._data.dataset import Dataset
from jaxstat.mixture._model.capabilities import FixableParameters
from jaxstat.mixture._model.constraints import FixedParameters
from jaxstat.mixture._protocol import ComponentFamily, Mixture, get_family

# Seeding scales a discrete column by its range, up to this many grid steps, if its IQR is smaller.
MAX_SEEDING_STEPS = 16


def get_subsample_size(num_components: int, dim: int) -> int:
    """Return the number of rows that suffices to rank local optima."""
    return max(4096, 32 * num_components * (dim + 1))


def draw_weighted_subsample(dataset: Dataset, num_components: int) -> Dataset:
    """Return an importance sample of the rows that includes distant outliers and rare labels."""
    num_samples = get_subsample_size(num_components, dataset.dim)
    if dataset.num_rows <= num_samples:
        return dataset if dataset.is_in_memory else dataset.sample_rows(None, dataset.num_rows)

    def compute_importances(partition: Dataset) -> Array:
        """Return each row's squared distance from the median, and whether it has a label."""
        distances = jnp.abs(partition.standardize(partition.rows)).max(0)
        criteria = [jnp.minimum(distances, MAX_WHITENED_DISTANCE) ** 2]
        if partition.labels is not None:
            criteria.append(partition.labels >= 0)
        return jnp.stack(criteria) * (partition.get_row_weights() / dataset.total_weight)[None]

    # Rounded totals and integer masses select the same rows in any order of summation.
    totals = dataset.sum(lambda partition: compute_importances(partition).sum(1))
    totals = lax.reduce_precision(jnp.maximum(totals, 1 / MAX_WHITENED_DISTANCE), 8, 6)

    def compute_masses(partition: Dataset) -> Array:
        importances = compute_importances(partition) / totals[:, None] / 4
        increments = jnp.minimum(importances, 4 / num_samples).sum(0)
        fractions = partition.get_row_weights() / dataset.total_weight
        return jnp.ceil(2**30 * (fractions + increments)).astype(np.uint32)

    subsample = dataset.sample_rows(compute_masses, num_samples)
    fractions = subsample.get_row_weights() / dataset.total_weight
    weights = jnp.nan_to_num(fractions / compute_masses(subsample))
    return replace(
        subsample.replace_weights(weights * (dataset.total_weight / weights.sum())),
        effective_num_rows=jnp.minimum(dataset.effective_num_rows, num_samples),
    )


def get_complete_row_weights(dataset: Dataset) -> Array:
    """Return the rows' weights in units of rows, with 0 for those that have missing values."""
    weights = dataset.get_row_weights() * (dataset.effective_num_rows / dataset.total_weight)
    if dataset.observed_mask is None:
        return weights
    return jnp.where(dataset.observed_mask.all(0), weights, 0)


def get_seeding_scales(dataset: Dataset) -> Array:
    """Return each column's unit of distance. The IQR of a column with few levels is too small."""
    if dataset.grid_step is None:
        return dataset.iqr
    ranges = jnp.minimum(dataset.max_abs_deviation, MAX_SEEDING_STEPS * dataset.grid_step)
    return jnp.maximum(dataset.iqr, ranges)


def draw_starts(
    key: Array,
    dataset: Dataset,
    family: ComponentFamily,
    num_components: int,
    num_starts: int,
    executor: Executor,
    num_active: int | Array | None = None,
) -> Mixture:
    """Return `num_starts` models on a leading axis, whose first `num_active` weights are equal."""
    is_active = jnp.arange(num_components) < (num_components if num_active is None else num_active)

    def draw_start(item: tuple[Array, Array]) -> Mixture:
        seed_indices, residual_std = _draw_seeds(*item, dataset, is_active)
        log_weights = jnp.log(is_active / is_active.sum(dtype=residual_std.dtype))
        seed_rows = jax.tree.map(jnp.transpose, dataset.rows[:, seed_indices]).with_low_part()
        return family.initialize_model(log_weights, seed_rows, residual_std, dataset)

    items = derive_item_keys(key, num_starts), jnp.arange(num_starts)
    item_bytes = (_count_trials(num_components) + 4) * count_bytes(dataset.rows.high)
    return map_items(draw_start, items, executor, item_bytes=item_bytes, distribute=True)


def align_to_fixed_parameters[Model: Mixture](
    starts: Model, dataset: Dataset, fixed: FixedParameters | None
) -> Model:
    """Permute the components of each start to match `fixed`."""
    family = get_family(starts)
    if fixed is None or not isinstance(family, FixableParameters):
        return starts
    return family.align_starts(starts, dataset, fixed)


def _count_trials(num_components: int) -> int:
    """Return the number of candidates per seed of greedy k-means++."""
    return 4 + 2 * int(math.log(num_components))


class _SeedingState(NamedTuple):
    min_distances: Array
    """`(N,)`: each row's squared distance from its nearest seed."""
    squared_residuals: Array
    """`(D, N)`: the same by column."""


def _draw_seeds(
    key: Array, start_index: Array, dataset: Dataset, is_active: Array
) -> tuple[Array, Array]:
    """Return one row index per component, and each column's residual standard deviation.

    Even starts use greedy k-means++, which finds well-separated clusters. Odd ones alternate
    between plain k-means++ and uniformly random rows, which find the optima that k-means misses.
    """
    num_components, observed_mask, labels = len(is_active), dataset.observed_mask, dataset.labels
    points = dataset.standardize(dataset.rows)
    points = jnp.clip(points, -MAX_WHITENED_DISTANCE, MAX_WHITENED_DISTANCE)
    fractions = priorities = dataset.get_row_weights() / dataset.total_weight
    if observed_mask is not None:  # A seed's missing values are only placeholders.
        priorities = fractions * jax.nn.softmax(3.0 * observed_mask.sum(0))
    # The random numbers equal those of a mixture without the inactive components.
    trial_counts = [_count_trials(num_active) for num_active in range(1, num_components + 1)]
    num_trials = jnp.asarray(trial_counts)[is_active.sum() - 1]
    uniforms = jax.random.uniform(key, (num_components * trial_counts[-1],), points.dtype)
    trial_indices = jnp.minimum(np.arange(trial_counts[-1]), num_trials - 1)
    uniforms = uniforms[np.arange(num_components)[:, None] * num_trials + trial_indices[None]]
    is_greedy, uses_distances = start_index % 2 == 0, start_index % 4 != 3

    def add_seed(
        state: _SeedingState, item: tuple[Array, Array, Array]
    ) -> tuple[_SeedingState, Array]:
        (min_distances, squared_residuals), (uniform, component, is_used) = state, item
        is_first = component == 0
        masses = priorities * jnp.where(
            uses_distances & ~is_first, min_distances, min_distances > 0
        )
        if labels is not None:
            labeled = jnp.where(labels == component, priorities, 0)
            masses = jnp.where(labeled.any(), labeled, jnp.where(labels < 0, masses, 0))
        cumulative = jnp.cumsum(jnp.where(masses.sum() > 0, masses, fractions))
        candidates = (cumulative[None] <= uniform[:, None] * cumulative[-1]).sum(1)
        squares = (points[None] - points.T[candidates][..., None]) ** 2
        squares = squares if observed_mask is None else squares * observed_mask[None]
        costs = (fractions[None] * jnp.minimum(squares.sum(1), min_distances[None])).sum(1)
        best = jnp.where(is_greedy & ~is_first, costs.argmin(), 0)
        distances = jnp.where(is_used, squares[best].sum(0), jnp.inf)
        is_nearer = (distances < min_distances)[None]
        squared_residuals = jnp.where(is_nearer, squares[best], squared_residuals)
        state = _SeedingState(jnp.minimum(distances, min_distances), squared_residuals)
        return state, candidates[best]

    state = _SeedingState(jnp.full_like(fractions, jnp.inf), jnp.zeros_like(points))
    state, indices = lax.scan(add_seed, state, (uniforms, jnp.arange(num_components), is_active))
    variances = (fractions[None] * state.squared_residuals).sum(1)
    return indices, dataset.iqr * jnp.sqrt(jnp.where(variances > 0, variances, 1e-2))
