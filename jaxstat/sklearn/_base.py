"""The base classes of the estimators: input validation, precision, random keys and pickling."""

from collections.abc import Callable
from typing import Self

import jax
import numpy as np
from jaxtyping import PyTree
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from jaxstat._core.tracing import is_key
from jaxstat._core.types import DataLike, HostOrDeviceArray
from jaxstat._core.validation.arrays import validate_sample_weight

RandomState = int | np.random.RandomState | jax.Array | None
Weights = HostOrDeviceArray | None


class Estimator(BaseEstimator):
    """Validates input as scikit-learn does, and runs jaxstat in the training data's precision."""

    _min_num_rows = 1
    random_state: RandomState
    model_: PyTree

    def fit(self, X: DataLike, y: DataLike, sample_weight: DataLike | None = None) -> Self:
        """Fit the model.

        Args:
            X: `(N, D)` rows.
            y: `(N,)` responses or labels.
            sample_weight: `(N,)` frequency weights.

        Returns:
            The estimator.

        Raises:
            ValueError: if the data or an option is invalid.
        """
        return self._validate_and_fit(X, y, sample_weight, self._fit)

    def _fit(self, X: np.ndarray, y: np.ndarray, weights: Weights) -> PyTree:
        """Return `model_` for validated data, and set any other fitted attributes."""
        raise NotImplementedError

    def _validate_and_fit(
        self,
        X: DataLike,
        y: DataLike | None,
        sample_weight: DataLike | None,
        fit: Callable[[np.ndarray, np.ndarray, Weights], PyTree],
    ) -> Self:
        tags = self.__sklearn_tags__()
        options = {
            "dtype": [np.float64, np.float32],
            "ensure_min_samples": self._min_num_rows,
            "ensure_all_finite": self._get_finiteness_option(),
        }
        is_classifier = tags.classifier_tags is not None
        if tags.target_tags.required:
            rows, targets = validate_data(self, X, y, y_numeric=not is_classifier, **options)
        else:
            rows, targets = validate_data(self, X, **options), None
        weights = validate_sample_weight(sample_weight, len(rows))
        if is_classifier:
            check_classification_targets(targets)
            is_used = np.ones(len(rows), bool) if weights is None else np.asarray(weights) > 0
            self.classes_ = np.unique(targets[is_used])
            targets = np.where(is_used, np.searchsorted(self.classes_, targets), 0)
        is_float64 = bool(rows.dtype == np.float64)
        with jax.enable_x64(is_float64):
            self.model_, self._is_float64 = fit(rows, targets, weights), is_float64
        return self

    def _call_model(
        self, function: Callable[[PyTree, np.ndarray], HostOrDeviceArray], X: DataLike
    ) -> np.ndarray:
        """Return `function(model_, X)` for validated `X`, in the precision of the fit."""
        check_is_fitted(self, "model_")
        dtype = np.float64 if self._is_float64 else np.float32
        finiteness = self._get_finiteness_option()
        rows = validate_data(self, X, reset=False, dtype=dtype, ensure_all_finite=finiteness)
        with jax.enable_x64(self._is_float64):
            return np.array(function(self.model_, rows))

    def _get_finiteness_option(self) -> str | bool:
        return "allow-nan" if self.__sklearn_tags__().input_tags.allow_nan else True

    def _make_key(self) -> jax.Array:
        state = self.random_state
        if isinstance(state, jax.Array):
            return jax.random.clone(state) if is_key(state) else state
        return jax.random.key(check_random_state(state).randint(2**31))

    # JAX would downcast float64 device arrays when it unpickles them.
    def __getstate__(self) -> dict[str, object]:
        state = dict(super().__getstate__())
        return state | {"model_": jax.device_get(self.model_)} if "model_" in state else state

    def __setstate__(self, state: dict[str, object]) -> None:
        if "model_" in state:
            with jax.enable_x64(state["_is_float64"]):
                state = state | {"model_": jax.device_put(jax.tree.map(np.array, state["model_"]))}
        super().__setstate__(state)


class Regressor(RegressorMixin, Estimator):
    def predict(self, X: DataLike) -> np.ndarray:
        """Return the predicted response of each row."""
        return self._call_model(lambda model, rows: model.predict(rows), X)


class Classifier(ClassifierMixin, Estimator):
    def predict_proba(self, X: DataLike) -> np.ndarray:
        """Return the `(N, K)` probabilities of `classes_`."""
        return self._call_model(lambda model, rows: model.predict_proba(rows), X)

    def predict(self, X: DataLike) -> np.ndarray:
        """Return the most probable label of each row."""
        class_indices = self.predict_proba(X).argmax(1)
        return self.classes_[class_indices]
