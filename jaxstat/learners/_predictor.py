"""The public result of a learner's fit."""

from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PyTree

from jaxstat._core.execution import Executor, make_executor
from jaxstat._core.execution.memory import check_device_memory
from jaxstat._core.numerics.double_word import DoubleWord, call_in_float64
from jaxstat._core.pytree import InputSchemaMixin, pytree, replace, static
from jaxstat._core.tracing import get_float_dtype
from jaxstat._core.types import DataLike, HostOrDeviceArray
from jaxstat._core.validation.arguments import check_unbatched, require_key, validate_integer
from jaxstat._core.validation.arrays import validate_at_least_1d, validate_data
from jaxstat._core.validation.frames import get_column_names
from jaxstat._core.validation.input_schema import match_input
from jaxstat.learners._input import ColumnFlags, count_columns, transfer_rows
from jaxstat.learners._losses import break_ties, compute_losses
from jaxstat.learners._model import Model
from jaxstat.learners._permutation_importance import compute_permutation_importance
from jaxstat.learners._target_encoding import TargetEncoding


@pytree
class Predictor(InputSchemaMixin):
    """A fitted learner. It takes `x` and returns responses or labels in the training format."""

    model: PyTree
    """A `Model`, whose outputs are relative to `origin`."""
    origin: DoubleWord
    """`(K,)`."""
    target_scale: Array
    """`(K,)`: the maximum absolute deviation of the training targets from one of them."""
    converged: Array
    """False if the fit is unreliable."""
    encoding: TargetEncoding = static()
    num_columns: int = static()
    allows_nan: ColumnFlags = static()
    """True for the columns that enter no arithmetic."""

    def predict(self, x: DataLike) -> HostOrDeviceArray:
        """Predict the response, or the most probable label, of each row.

        Args:
            x: `(N, D)` rows. The columns of a data frame are matched by name.

        Returns:
            `(N,)` labels, or responses shaped like the training `y`.

        Raises:
            ValueError: if `x` has the wrong columns or an invalid value.
        """
        return self._decode(self._compute_outputs(x))

    def __call__(self, x: DataLike) -> HostOrDeviceArray:
        return self.predict(x)

    def predict_proba(self, x: DataLike) -> Array:
        """Return the `(N, K)` probabilities of `classes` for the rows of `x`.

        Raises:
            ValueError: if the learner is not a classifier, or `x` is invalid.
        """
        self.encoding.check_has_classes()
        return self._compute_outputs(x)

    @property
    def classes(self) -> np.ndarray:
        """A classifier's labels, in sorted order."""
        return self.encoding.classes

    @property
    def coefficients(self) -> HostOrDeviceArray:
        """The coefficients of a linear model, `(D,)` or `(D, Y)`.

        For logistic regression with two classes, the `(D,)` log odds ratios of the second class;
        with more classes, `(D, K)` coefficients that sum to zero over the classes.
        """
        if _contains_exact_model(self.model):
            slopes = call_in_float64(_get_slopes, self.model)
        else:
            slopes = self.model.get_attribute("slopes")
        return self._squeeze_outputs(slopes.mT)

    @property
    def intercept(self) -> HostOrDeviceArray | np.floating:
        """The response, or the log odds, where every column is zero."""
        return self._squeeze_outputs(call_in_float64(_compute_intercepts, self.model, self.origin))[
            ()
        ]

    @property
    def importances(self) -> Array:
        """For trees, `(D,)`: each column's fraction of the total decrease in impurity."""
        return self.model.get_attribute("importances")

    @require_key
    def permutation_importance(
        self, key: Array, x: DataLike, y: DataLike, *, num_repeats: int = 5
    ) -> Array:
        """Measure the increase in error when each column is permuted.

        Args:
            key: a random key.
            x: held-out rows.
            y: their responses or labels.
            num_repeats: the number of permutations to average over.

        Returns:
            `(D,)` increases in the mean squared error or the misclassification rate.

        Raises:
            ValueError: if `x`, `y` or `num_repeats` is invalid.
        """
        rows, num_repeats = self._validate_rows(x), validate_integer("num_repeats", num_repeats)
        targets = self.encoding.encode(y, rows.high.shape[1])
        predictor, executor = self._refresh_cache_key(rows), self._make_executor()
        return compute_permutation_importance(
            key, _compute_error, predictor, rows, targets, num_repeats, executor
        )

    def __repr__(self) -> str:
        return f"Predictor({type(self.model).__name__}, num_columns={self.num_columns})"

    @property
    def _is_classifier(self) -> bool:
        return self.encoding.labels is not None

    def _make_executor(self) -> Executor:
        return make_executor(self.target_scale)

    def _validate_rows(
        self, x: DataLike, weights: HostOrDeviceArray | None = None, num_copies: int = 1
    ) -> DoubleWord:
        """Return `x` as `(D, N)` rows, if `num_copies` predictions per row fit in memory."""
        check_unbatched(self, self.target_scale.shape[:-1])
        x = match_input(x, self)
        array, flags = validate_at_least_1d("x", x), self.allows_nan
        if count_columns(array) != self.num_columns:
            raise ValueError(f"x has shape {array.shape}, but must be (rows, {self.num_columns}).")
        rows, _ = validate_data(
            array, weights, allow_nan=flags, allow_large=flags, column_names=get_column_names(x)
        )
        required_bytes = (
            3 * num_copies * len(rows) * self.encoding.num_outputs * get_float_dtype().itemsize
        )
        check_device_memory(
            required_bytes, "The predictions", "Predict fewer rows at a time.", self.target_scale
        )
        return transfer_rows(x, rows, _contains_exact_model(self.model), flags)

    def _refresh_cache_key(self, rows: DoubleWord) -> Self:
        """Key any user-defined code on its current trace, before passing `self` to `jit`."""
        model = self.model.refresh_cache_key(rows)
        return self if model is self.model else replace(self, model=model)

    def _compute_outputs(self, x: DataLike) -> PyTree:
        rows = self._validate_rows(x)
        return _predict(self._refresh_cache_key(rows), rows, self._make_executor())

    def _postprocess(self, outputs: Array, rows: DoubleWord) -> PyTree:
        """Convert a model's outputs to `(N, K)` probabilities or double-word `(K, N)` responses."""
        if self._is_classifier:
            return break_ties(outputs, rows).T
        origin = jax.tree.map(lambda a: jnp.broadcast_to(a[:, None], outputs.shape), self.origin)
        return origin + outputs

    def _decode(self, outputs: PyTree) -> HostOrDeviceArray:
        """Convert the result of `_postprocess` to labels or responses."""
        if self._is_classifier:
            return self.encoding.decode_labels(outputs.argmax(-1))
        return self.encoding.decode_responses(outputs, self.target_scale)

    def _squeeze_outputs(self, values: HostOrDeviceArray) -> HostOrDeviceArray:
        """Drop the last axis, of K outputs, for a single response or two classes."""
        if self._is_classifier:
            is_binary = self.encoding.num_outputs == 2
            return (values[..., 1:] - values[..., :1])[..., 0] if is_binary else values
        return values[..., 0] if self.encoding.is_single_response else values


def _contains_exact_model(model: Model) -> bool:
    def requires_exact_rows(node: object) -> bool:
        return isinstance(node, Model) and node.requires_exact_rows

    return any(map(requires_exact_rows, jax.tree.leaves(model, is_leaf=requires_exact_rows)))


@jax.jit
def _get_slopes(model: Model) -> Array:
    return model.get_attribute("slopes")


@jax.jit
def _compute_intercepts(model: Model, origin: Array) -> Array:
    return origin + model.get_attribute("intercepts")


@jax.jit(static_argnames="executor")
def _predict(predictor: Predictor, rows: DoubleWord, executor: Executor) -> PyTree:
    return predictor._postprocess(predictor.model.predict_in_batches(rows, executor), rows)


def _compute_error(
    predictor: Predictor, rows: DoubleWord, targets: DoubleWord, executor: Executor
) -> Array:
    outputs = predictor.model.predict_in_batches(rows, executor)
    centered_targets = targets - predictor.origin[:, None]
    return compute_losses(outputs, centered_targets, rows, predictor._is_classifier).mean()
