"""Starts derived from a fit: merge two components, then split another or add a new one.

These moves reach optima that random starts seldom do, such as a narrow cluster on a broad one (Ueda
et al., 2000). The formulas for single components come from the family's `SplitMergeMoves`.
"""

import math
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float

from jaxstat._core.numerics import linalg
from jaxstat._core.pytree import pytree, replace, tree_concatenate, tree_index, tree_where
from jaxstat.mixture._data.dataset import Dataset
from jaxstat.mixture._em.squarem import SquaremIterate
from jaxstat.mixture._model.capabilities import SplitMergeMoves
from jaxstat.mixture._model.constraints import ModelConstraints
from jaxstat.mixture._model.initialization import get_complete_row_weights
from jaxstat.mixture._protocol import Mixture, get_family

NUM_BIRTHS = NUM_SPLITS = 4
# Move `i` applies the merge of rank `MERGE_RANKS[i]`, then addition `ADDITIONS[i]`: a birth if that
# is below `NUM_BIRTHS`, and otherwise a split. Move 0 is replaced by the fit itself.
MERGE_RANKS = np.repeat([0, 1, 2], [8, 4, 4])
ADDITION_INDICES = np.array([0, 0, 1, 2, 3, 4, 5, 6, 0, 1, 4, 5, 0, 1, 4, 5])
NUM_MOVES = len(ADDITION_INDICES)
# A component is removable if the others have more than this fraction of its rows' responsibility.
# That is the overlap of two equal normals 3.6 standard deviations apart.
MIN_OVERLAP = 0.05
# Limits on the rows that are searched for births, and on rows * components * columns.
MAX_BIRTH_ROWS, MAX_BIRTH_VALUES = 2**17, 2**23


@pytree
class Starts:
    """The initial models of one round of a search, on a leading axis."""

    models: Mixture
    is_unused: Array
    has_moves: Array
    """Whether they are moves from a fit, not random starts."""
    has_significant_birth: Array
    """Whether start 1 gains on all rows, even if a subsample is too small to show that."""


class Merges(NamedTuple):
    """For each component, the result of merging it into its partner."""

    merge_targets: Array
    components: Mixture
    losses: Array
    """In nats of the subsample; 0 for a spurious component."""


def find_removable_components(
    model: Mixture, is_spurious: Bool[Array, " components"], subsample: Dataset
) -> Bool[Array, " components"]:
    """Return which components are spurious, or overlap the others."""
    log_joint = get_family(model).compute_log_joint(model, subsample.rows)
    responsibilities = jax.nn.softmax(log_joint, 0)
    weighted = responsibilities * get_complete_row_weights(subsample)[None]
    return is_spurious | (((1 - responsibilities - MIN_OVERLAP) * weighted).sum(1) > 0)


def propose_moves(
    starts: Starts,
    best: SquaremIterate,
    is_removable: Bool[Array, " components"],
    subsample: Dataset,
    dataset: Dataset,
    constraints: ModelConstraints,
) -> Starts:
    """Replace the first `NUM_MOVES` of `starts` by moves from `best`; the others are unused."""
    model, weights = best.model, get_complete_row_weights(subsample)
    family = cast(SplitMergeMoves, get_family(model))
    log_joint = get_family(model).compute_log_joint(model, subsample.rows)
    merges = _evaluate_merges(best, log_joint, weights, subsample, constraints)
    merge_targets, indices = merges.merge_targets, jnp.arange(model.num_components)
    is_duplicate = (
        (merge_targets[merge_targets] == indices)
        & (merge_targets < indices)
        & is_removable[merge_targets]
    )
    losses = jnp.where(is_removable & ~is_duplicate, merges.losses, jnp.inf)
    removed_indices = _find_largest(-losses, int(MERGE_RANKS.max()) + 1)[MERGE_RANKS]

    birth_dataset = _sample_birth_rows(dataset, model.num_components, subsample.num_rows)
    births = family.propose_births(model, birth_dataset, constraints)
    weighted_responsibilities = jax.nn.softmax(log_joint, 0) * weights[None]
    split_scores = family.compute_split_scores(model, log_joint, weighted_responsibilities)
    split_scores = jnp.where(constraints.get_active_mask(model), split_scores, -1)
    split_indices = _find_largest(split_scores, NUM_SPLITS)

    def apply_move(removed: Array, addition: Array) -> Mixture:
        merge_target = merge_targets[removed]
        merged = _set_component(model, merge_target, _get_component(merges.components, removed))
        birth = tree_index(births.components, addition % NUM_BIRTHS)
        source = split_indices[addition % NUM_SPLITS]
        source = jnp.where(source == removed, merge_target, source)
        left, right = family.split_component(_get_component(merged, source), subsample)
        proposed_models = tree_where(
            addition < NUM_BIRTHS,
            _set_component(merged, removed, birth),
            _set_component(_set_component(merged, source, left), removed, right),
        )
        proposed_models = family.restore_shared_parameters(proposed_models, model, constraints)
        return replace(proposed_models, log_weights=jax.nn.log_softmax(proposed_models.log_weights))

    moves = jax.vmap(apply_move)(removed_indices, jnp.asarray(ADDITION_INDICES))
    moves = tree_where(jnp.arange(NUM_MOVES) == 0, tree_index(model, None), moves)
    is_unused = (losses[removed_indices] == jnp.inf) | (model.num_components <= MERGE_RANKS)
    return Starts(
        models=tree_concatenate(moves, tree_index(starts.models, np.s_[NUM_MOVES:])),
        is_unused=jnp.ones_like(starts.is_unused).at[:NUM_MOVES].set(is_unused),
        has_moves=jnp.asarray(True),
        # Under the null hypothesis, the largest gain is below the logarithm of the row count.
        has_significant_birth=births.gains[0] > math.log(birth_dataset.num_rows),
    )


def _evaluate_merges(
    best: SquaremIterate,
    log_joint: Float[Array, "components rows"],
    weights: Float[Array, " rows"],
    subsample: Dataset,
    constraints: ModelConstraints,
) -> Merges:
    """Merge each component with the one that it overlaps most, and compute the likelihood lost."""
    model, responsibilities = best.model, jax.nn.softmax(log_joint, 0)
    family, is_active = get_family(model), jnp.asarray(constraints.get_active_mask(model))
    overlaps = linalg.dot(responsibilities * weights[None], responsibilities.T)
    overlaps = jnp.where(best.is_spurious[None], -1, overlaps)
    is_eligible = is_active[None] & ~jnp.eye(model.num_components, dtype=bool)
    merge_targets = jnp.where(is_eligible, overlaps, -2).argmax(1)
    merged = cast(SplitMergeMoves, family).merge_components(model, merge_targets, constraints)

    # Each row's density after a merge, relative to its density before.
    log_densities = jax.nn.logsumexp(log_joint, 0)
    log_ratios = family.compute_log_joint(merged, subsample.rows) - log_densities[None]
    unchanged = jnp.maximum(1 - (responsibilities + responsibilities[merge_targets]), 1e-30)
    density_ratios = unchanged + jnp.exp(jnp.minimum(log_ratios, 60))
    losses = -(jnp.log(density_ratios) * weights[None]).sum(1)
    return Merges(merge_targets, merged, jnp.where(best.is_spurious, 0, losses))


def _sample_birth_rows(dataset: Dataset, num_components: int, min_rows: int) -> Dataset:
    max_rows = min(MAX_BIRTH_ROWS, MAX_BIRTH_VALUES // (num_components * dataset.dim))
    num_rows = min(max(max_rows, min_rows), dataset.num_rows)
    if num_rows == dataset.num_rows and dataset.is_in_memory:
        return dataset
    return dataset.sample_rows(None, num_rows)


def _find_largest(values: Array, num_indices: int) -> Array:
    """Return the indices of the largest values, and repeat them if there are too few."""
    _, indices = lax.top_k(values, min(num_indices, len(values)))
    return indices[np.arange(num_indices) % len(values)]


def _get_component(model: Mixture, index: Array) -> Mixture:
    return jax.tree.map(lambda leaf: leaf[index % len(leaf)], model)


def _set_component(model: Mixture, index: Array, component: Mixture) -> Mixture:
    return jax.tree.map(
        lambda leaf, value: tree_where(jnp.arange(len(leaf)) == index, value[None], leaf),
        model,
        component,
    )
