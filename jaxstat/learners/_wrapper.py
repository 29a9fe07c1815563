"""The base class of learners that contain another learner."""

from typing import Self

import numpy as np
from jax import Array
from jaxtyping import PyTree

from jaxstat._core.pytree import replace
from jaxstat._core.types import HostOrDeviceArray
from jaxstat._core.validation.frames import ColumnNames
from jaxstat.learners._learner import Learner
from jaxstat.learners._precision import Precision


class LearnerWrapper(Learner[PyTree, PyTree]):
    """Delegates the host-side hooks to `learner`."""

    learner: Learner

    @property
    def classifies(self) -> bool:  # type: ignore[override]
        """Whether the wrapped learner is a classifier."""
        return self.learner.classifies

    @property
    def _allows_nan(self) -> bool:  # type: ignore[override]
        return self.learner._allows_nan

    @property
    def _convergence_hint(self) -> str:  # type: ignore[override]
        return self.learner._convergence_hint

    @property
    def _is_shift_equivariant(self) -> bool:
        return self.learner._is_shift_equivariant

    def _check_rows(self, num_rows: int, weights: HostOrDeviceArray | None) -> None:
        self.learner._check_rows(num_rows, weights)

    def _resolve_names(self, names: ColumnNames | None) -> Self:
        return replace(self, learner=self.learner._resolve_names(names))

    def _find_nan_columns(self, num_columns: int) -> np.ndarray:
        return self.learner._find_nan_columns(num_columns)

    def _measure_precision(
        self, rows: HostOrDeviceArray, weights: HostOrDeviceArray | None
    ) -> Precision:
        return self.learner._measure_precision(rows, weights)

    def _refresh_cache_key(self, shape: tuple[int, ...], num_outputs: int | None) -> Learner:
        return replace(self, learner=self.learner._refresh_cache_key(shape, num_outputs))

    def _increase_capacity(self, features: PyTree, y: Array, weights: Array | None) -> Self | None:
        larger_learner = self.learner._increase_capacity(features, y, weights)
        return None if larger_learner is None else replace(self, learner=larger_learner)
