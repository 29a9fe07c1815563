"""A learner that uses a subset of the columns."""

from collections.abc import Sequence
from typing import Self, cast

import jax
import numpy as np
from jax import Array
from jaxtyping import PyTree

from jaxstat._core.execution import Executor
from jaxstat._core.numerics.double_word import DoubleWord
from jaxstat._core.pytree import pytree, replace, static
from jaxstat._core.types import HostOrDeviceArray
from jaxstat._core.validation.arguments import validate_integer
from jaxstat._core.validation.frames import ColumnNames
from jaxstat.learners._learner import Learner, LeaveOneOutResult
from jaxstat.learners._model import Model
from jaxstat.learners._precision import Precision, has_extra_precision
from jaxstat.learners._user_learner import LearnerLike, validate_learner
from jaxstat.learners._wrapper import LearnerWrapper


@pytree
class ColumnsModel(Model):
    """A model that is applied to the given columns."""

    model: Model
    columns: tuple[int, ...] = static()

    def __call__(self, rows: DoubleWord) -> Array:
        return self.model(rows[np.array(self.columns)])

    def predict_in_batches(self, rows: DoubleWord, executor: Executor) -> Array:
        return self.model.predict_in_batches(rows[np.array(self.columns)], executor)

    def has_converged(self) -> Array:
        return self.model.has_converged()

    def get_attribute(self, name: str) -> Array:
        return self.model.get_attribute(name)

    def refresh_cache_key(self, rows: DoubleWord) -> Model:
        def get_selected_shape(leaf: Array) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((len(self.columns), leaf.shape[1]), leaf.dtype)

        model = self.model.refresh_cache_key(jax.tree.map(get_selected_shape, rows))
        return self if model is self.model else replace(self, model=model)


@pytree
class Columns(LearnerWrapper):
    """A learner on a subset of the columns of x, so that a stack's members can differ.

    Its coefficients and importances refer to these columns only. The others may contain NaN.

    Args:
        learner: the learner to apply to the columns.
        columns: one or more indices, or names of a data frame's columns.

    Raises:
        ValueError: if `learner` is not a learner, or `columns` is neither indices nor names.
    """

    learner: Learner
    columns: tuple[int | str, ...] = static()
    """`_resolve_names` replaces names by indices."""

    def __init__(
        self, learner: LearnerLike, columns: int | str | Sequence[int] | Sequence[str] | np.ndarray
    ) -> None:
        labels = np.asarray(columns, object).ravel().tolist()
        if labels and all(isinstance(label, str) for label in labels):
            labels = list(map(str, labels))
        elif labels and np.asarray(labels).dtype.kind in "iu":
            labels = [validate_integer("columns", label, 0) for label in labels]
        else:
            raise ValueError(f"columns must be one or more indices, or names, not {columns!r}.")
        vars(self).update(learner=validate_learner(learner), columns=tuple(labels))

    def __repr__(self) -> str:
        return f"Columns({self.learner}, {list(self.columns)})"

    @property
    def _indices(self) -> tuple[int, ...]:
        return cast(tuple[int, ...], self.columns)

    def _resolve_names(self, names: ColumnNames | None) -> Self:
        indices = self._indices
        if isinstance(self.columns[0], str):
            if names is None:
                raise ValueError(f"columns has the names {list(indices)}, but x is not a frame.")
            if missing := [label for label in self.columns if label not in names]:
                raise ValueError(f"x lacks the columns {missing}, and has {list(names)!r:.200}.")
            indices = tuple(map(names.index, self.columns))
        if names is not None:
            _check_indices(indices, len(names))
            names = tuple(names[index] for index in indices)
        return replace(self, learner=self.learner._resolve_names(names), columns=indices)

    def _find_nan_columns(self, num_columns: int) -> np.ndarray:
        _check_indices(self._indices, num_columns)
        must_be_finite = ~self.learner._find_nan_columns(len(self.columns))
        return ~np.isin(np.arange(num_columns), np.array(self.columns)[must_be_finite])

    def _measure_precision(
        self, rows: HostOrDeviceArray, weights: HostOrDeviceArray | None
    ) -> Precision:
        _check_indices(self._indices, rows.shape[1])
        if not has_extra_precision(rows):
            return Precision()
        return self.learner._measure_precision(rows[:, list(self._indices)], weights)

    def _adapt_to_data(self, rows: HostOrDeviceArray, weights: HostOrDeviceArray | None) -> Self:
        _check_indices(self._indices, rows.shape[1])
        learner = self.learner._adapt_to_data(rows[:, list(self._indices)], weights)
        return replace(self, learner=learner)

    def _refresh_cache_key(self, shape: tuple[int, ...], num_outputs: int | None) -> Learner:
        return super()._refresh_cache_key((len(self.columns), shape[1]), num_outputs)

    def _supports_closed_form_loo(self, num_rows: int, num_columns: int) -> bool:
        return self.learner._supports_closed_form_loo(num_rows, len(self.columns))

    def _prepare(self, rows: DoubleWord, weights: Array | None) -> PyTree:
        return self.learner._prepare(rows[np.array(self.columns)], weights)

    def _fit(self, key: Array, features: PyTree, y: Array, weights: Array | None) -> ColumnsModel:
        return ColumnsModel(self.learner._fit(key, features, y, weights), self._indices)

    def _prepare_resampling(self, features: PyTree, y: Array, weights: Array | None) -> PyTree:
        return self.learner._prepare_resampling(features, y, weights)

    def _fit_resample(self, key: Array, shared: PyTree, weights: Array) -> ColumnsModel:
        return ColumnsModel(self.learner._fit_resample(key, shared, weights), self._indices)

    def _leave_one_out(self, features: PyTree, y: Array, weights: Array) -> LeaveOneOutResult:
        result = self.learner._leave_one_out(features, y, weights)
        return replace(result, model=ColumnsModel(result.model, self._indices))


def _check_indices(indices: tuple[int, ...], num_columns: int) -> None:
    if max(indices) >= num_columns:
        raise ValueError(f"columns has the index {max(indices)}, but x has {num_columns} columns.")
