"""Decision trees with exact splits (Breiman et al., 1984)."""

import math
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxstat._core.numerics.double_word import DoubleWord
from jaxstat._core.numerics.float64 import ExactDoubleWord, Float64Bits
from jaxstat._core.numerics.indexing import take_flat
from jaxstat._core.numerics.sorting import compute_sort_keys, sort
from jaxstat._core.pytree import pytree, replace, static
from jaxstat._core.tracing import is_concrete
from jaxstat._core.types import HostOrDeviceArray
from jaxstat._core.validation.arguments import validate_integer
from jaxstat.learners._learner import Learner, fill_weights
from jaxstat.learners._precision import Precision, get_ordinal_precision
from jaxstat.learners._thresholds import compute_thresholds, sort_exact_values
from jaxstat.learners._tree_builder import TreeConfig, build_tree
from jaxstat.learners._tree_model import Tree
from jaxstat.learners._tree_nodes import SortedColumns

# y is treated as discrete if it lies on a grid of at most this many steps,
MAX_GRID_STEPS = 2**13
# to within this fraction of a step.
GRID_TOLERANCE = 2e-3
MAX_FEATURES_RULES = {"sqrt": math.sqrt, "log2": math.log2}


@pytree
class TreeFeatures:
    origin: Array
    x: Array | Float64Bits
    """`(D, N)`: the rows minus `origin`."""
    columns: SortedColumns


class TreeProblem(NamedTuple):
    features: TreeFeatures
    y: Array
    responses: Array
    """The transform of `y` whose squared error the splits minimize."""
    weights: Array | None


@pytree
class _TreeLearner(Learner[TreeFeatures, TreeProblem]):
    max_depth: int | None = static()
    min_samples_leaf: int = static()
    max_features: int | str | None = static()
    """A fraction is stored as text, because 1.0 and 1 would be the same cache key."""
    missing: bool | None = static()
    _allows_nan = True
    _convergence_hint = "The tree is not finite: y contains NaN, or no row has positive weight."

    def __init__(
        self,
        *,
        max_depth: int | None = None,
        min_samples_leaf: int = 1,
        max_features: int | float | str | None = None,
        missing: bool | None = None,
    ) -> None:
        vars(self).update(
            max_depth=None if max_depth is None else validate_integer("max_depth", max_depth),
            min_samples_leaf=validate_integer("min_samples_leaf", min_samples_leaf),
            max_features=_validate_max_features(max_features),
            missing=None if missing is None else bool(missing),
        )

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}(max_depth={self.max_depth}, "
            f"min_samples_leaf={self.min_samples_leaf}, max_features={self.max_features})"
        )

    def _count_candidate_columns(self, num_columns: int) -> int:
        if isinstance(self.max_features, str):
            rule = MAX_FEATURES_RULES.get(self.max_features)
            return max(
                int(rule(num_columns) if rule else float(self.max_features) * num_columns), 1
            )
        if self.max_features is not None and self.max_features > num_columns:
            raise ValueError(
                f"max_features is {self.max_features}, but x has {num_columns} columns."
            )
        return self.max_features or num_columns

    def _adapt_to_data(self, rows: HostOrDeviceArray, weights: HostOrDeviceArray | None) -> Self:
        self._count_candidate_columns(rows.shape[1])
        if not is_concrete(rows):
            return replace(self, missing=self.missing is not False)
        has_nan = np.isnan(np.asarray(rows)).any(1)
        if weights is not None and is_concrete(weights):
            has_nan &= np.asarray(weights) > 0
        if self.missing is False and has_nan.any():
            raise ValueError(f"missing is False, but row {has_nan.argmax()} of x contains NaN.")
        return replace(self, missing=bool(has_nan.any()))

    def _measure_precision(
        self, rows: HostOrDeviceArray, weights: HostOrDeviceArray | None
    ) -> Precision:
        return get_ordinal_precision(rows, weights)

    def _prepare(self, rows: DoubleWord, weights: Array | None) -> TreeFeatures:
        rows = lax.stop_gradient(rows)
        x: Array | Float64Bits
        if isinstance(rows, ExactDoubleWord):
            origin, x = jnp.zeros_like(rows.high[:, 0]), rows.bits
            keys, order = sort_exact_values(x)
        else:
            origin = _choose_origin(rows.high, weights)
            x = rows - DoubleWord(origin[:, None], None)
            keys = compute_sort_keys(x)
            order = jnp.argsort(jnp.where(jnp.isnan(x), jnp.iinfo(keys.dtype).max, keys), 1)
        is_missing, key_limits = jnp.isnan(rows.high), jnp.iinfo(keys.dtype)
        views = [jnp.where(is_missing, key_limits.max, keys)]
        if self.missing:
            views.append(jnp.where(is_missing, key_limits.min, keys))
            order = jnp.concatenate([order, jax.vmap(jnp.roll)(order, is_missing.sum(1))])
        is_missing, keys = (jnp.pad(a, ((0, 0), (0, 1))) for a in (is_missing, jnp.concat(views)))
        return TreeFeatures(origin, x, SortedColumns(is_missing, keys, order.astype(np.int32)))

    def _fit(self, key: Array, features: TreeFeatures, y: Array, weights: Array | None) -> Tree:
        weights = fill_weights(weights, y)
        return self._fit_tree(key, self._prepare_resampling(features, y, weights), weights, weights)

    def _prepare_resampling(
        self, features: TreeFeatures, y: Array, weights: Array | None
    ) -> TreeProblem:
        # The Gini impurity is the squared error of one-hot labels; for two classes one suffices.
        responses = lax.stop_gradient(y[1:] if self.classifies and len(y) == 2 else y)
        responses = responses if self.classifies else _normalize_responses(responses, weights)
        return TreeProblem(features, y, responses, weights)

    def _fit_resample(self, key: Array, shared: TreeProblem, weights: Array) -> Tree:
        # A bag draws each row as one unit, so its `sample_weight` does not count as copies.
        unit = 1 if shared.weights is None else jnp.where(shared.weights > 0, shared.weights, 1)
        return self._fit_tree(key, shared, weights, weights / unit)

    def _fit_tree(
        self, key: Array, problem: TreeProblem, weights: Array, num_copies: Array
    ) -> Tree:
        origin, x = problem.features.origin, problem.features.x
        num_candidates = self._count_candidate_columns(len(origin))
        state = build_tree(
            key,
            problem.features.columns,
            problem.responses,
            lax.stop_gradient(weights),
            lax.stop_gradient(num_copies),
            TreeConfig(self.max_depth, self.min_samples_leaf, num_candidates),
        )
        is_leaf, split_columns = state.node_splits < 0, state.split_columns >> 1
        leaf_indices = jnp.cumsum(is_leaf, dtype=np.int32) - 1
        row_leaves = leaf_indices[state.node_indices[:-1]]
        decreases = jax.ops.segment_sum(state.impurity_decreases, split_columns, len(origin))

        def get_split_values(rows: Array) -> Array | Float64Bits:
            indices = split_columns * len(weights) + rows
            return jax.tree.map(lambda leaf: take_flat(leaf.ravel(), indices), x)

        return Tree(
            origin=origin,
            split_columns=state.split_columns,
            thresholds=compute_thresholds(
                get_split_values(state.last_left_rows), get_split_values(state.first_right_rows)
            ),
            node_splits=jnp.where(is_leaf, ~leaf_indices, state.node_splits),
            leaf_values=_compute_leaf_means(problem.y, weights, row_leaves, len(split_columns) + 1),
            importances=decreases / jnp.where(decreases.sum() > 0, decreases.sum(), 1),
            depth=state.depth,
        )


@pytree
class TreeRegressor(_TreeLearner):
    """A regression tree whose splits minimize the squared error. NaN in x is a missing value.

    Args:
        max_depth: by default, nodes are split until they are pure.
        min_samples_leaf: the minimum number of rows in a leaf, counting copies.
        max_features: the number of columns sampled for each split: an integer, a fraction, "sqrt"
            or "log2". By default all are used; with fewer, a bag is a random forest.
        missing: False asserts that a traced x has no NaN, which halves the work.

    Raises:
        ValueError: if an option is out of range.
    """

    __init__ = _TreeLearner.__init__


@pytree
class TreeClassifier(_TreeLearner):
    """A classification tree that minimizes the Gini impurity, with `TreeRegressor`'s options."""

    classifies = True
    __init__ = _TreeLearner.__init__


def _validate_max_features(value: int | float | str | None) -> int | str | None:
    if isinstance(value, float | np.floating) and 0 < value <= 1:
        return str(float(value))
    if not isinstance(value, str | float | np.floating):
        return None if value is None else validate_integer("max_features", value)
    if value not in MAX_FEATURES_RULES:
        raise ValueError(
            'max_features must be an integer, a fraction in (0, 1], "sqrt", "log2" or None, not '
            f"{value!r}."
        )
    return str(value)


def _choose_origin(x: Array, weights: Array | None) -> Array:
    """Return the minimum of each column that is far from zero, so thresholds gain precision."""
    is_observed = ~jnp.isnan(x) & (True if weights is None else (weights > 0)[None])
    low = x.min(1, where=is_observed, initial=jnp.inf)
    high = x.max(1, where=is_observed, initial=-jnp.inf)
    # A difference within a factor of two is exact (Sterbenz's lemma), so no two values merge.
    is_exact = (low > 0) & (high < 2 * low) | (high < 0) & (low > 2 * high)
    return jnp.where(is_exact & (low <= high), low, 0)


def _normalize_responses(y: Array, weights: Array | None) -> Array:
    """Divide `y` by its range, or round it to its grid, so that ties do not depend on units."""
    if weights is not None:
        y = jnp.where((weights > 0)[None], y, y[:, weights.argmax(), None])
    y_range = jnp.ptp(y, 1).max()
    spacings = jnp.diff(jax.vmap(sort)(y))
    num_steps = jnp.round(y_range / spacings.min(where=spacings > 1e-6 * y_range, initial=jnp.inf))
    steps = (y - y.min(1, keepdims=True)) * (num_steps / y_range)
    max_error = jnp.abs(steps - jnp.round(steps)).max()
    is_on_grid = (num_steps <= MAX_GRID_STEPS) & (max_error < GRID_TOLERANCE)
    is_on_grid &= ~((spacings > 0) & (spacings <= 1e-6 * y_range)).any()
    scaled = y / jnp.where(y_range > 0, y_range, 1)
    return jnp.where(is_on_grid, jnp.round(steps) / MAX_GRID_STEPS, scaled)


def _compute_leaf_means(y: Array, weights: Array, row_leaves: Array, num_leaves: int) -> Array:
    """Average relative to each leaf's minimum, so that the mean of a pure leaf is exact."""
    row_leaves = jnp.where(weights > 0, row_leaves, num_leaves)
    leaf_weights = jax.ops.segment_sum(weights, row_leaves, num_leaves)
    minima = jax.ops.segment_min(lax.stop_gradient(y.T), row_leaves, num_leaves)
    minima = jnp.where((leaf_weights > 0)[:, None], minima, 0)
    offsets = y.T - minima.at[row_leaves].get(mode="clip")
    sums = jax.ops.segment_sum(weights[:, None] * offsets, row_leaves, num_leaves)
    return (minima + sums / jnp.where(leaf_weights > 0, leaf_weights, 1)[:, None]).T
