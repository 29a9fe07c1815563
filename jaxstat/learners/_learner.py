"""The learner protocol: `prepare` once, then `fit` for any weights."""

from typing import NamedTuple, Self, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PyTree

from jaxstat._core.numerics.double_word import DoubleWord
from jaxstat._core.pytree import construct_unchecked, pytree, static
from jaxstat._core.tracing import get_float_dtype, is_concrete
from jaxstat._core.types import DataLike, HostOrDeviceArray
from jaxstat._core.validation.arguments import require_key, warn_convergence
from jaxstat._core.validation.arrays import (
    fill_unused_rows,
    validate_data,
    validate_float_array,
    validate_sample_weight,
)
from jaxstat._core.validation.frames import ColumnNames, get_column_names
from jaxstat._core.validation.input_schema import set_schema
from jaxstat.learners._input import combine_flags, count_columns, transfer_rows
from jaxstat.learners._model import Model
from jaxstat.learners._precision import Precision, get_smooth_precision
from jaxstat.learners._predictor import Predictor
from jaxstat.learners._target_encoding import (
    CenteredTargets,
    TargetEncoding,
    center_targets,
    encode_targets,
)


class InputSchema(NamedTuple):
    """The arguments of `set_schema` for a predictor."""

    names: ColumnNames | None
    requires_float64: bool


class ValidatedInput(NamedTuple):
    """`(D, N)` rows on the device, with the learner that is adapted to them."""

    learner: "Learner"
    rows: DoubleWord
    weights: HostOrDeviceArray | None
    schema: InputSchema


@pytree
class Features:
    """The result of `Learner.prepare`."""

    value: PyTree
    weights: HostOrDeviceArray | None
    shape: tuple[int, ...] = static()
    """`(D, N)`."""
    learner_type: type = static()
    column_names: ColumnNames | None = static()
    requires_float64: bool = static()

    def __repr__(self) -> str:
        return f"Features({self.learner_type.__name__}, shape={self.shape})"


@pytree
class LeaveOneOutResult:
    """A fit to all rows, and the closed form of the fits that each omit one row."""

    model: Model
    prediction_shifts: Array
    """`(K, N)`: the change in each row's prediction when that row is omitted."""
    leverages: Array
    """`(N,)`: the diagonal of the hat matrix, or 1 where `prediction_shifts` is invalid."""
    max_refits: int = static()
    """An upper bound on the sum of `leverages`, and so on the rows that need a refit."""
    approximation_errors: Array | float = 0.0
    """`(N,)`: the error of an approximate shift, relative to the error that requires a refit."""


class Learner[Prepared, Shared]:
    """The base class of the built-in learners, which are pytrees.

    The public methods validate their input. A subclass implements `_prepare` and `_fit`, which are
    traced and take `(D, N)` rows and `(K, N)` targets; the other private methods are optional.
    `Prepared` is the result of `_prepare`, and `Shared` that of `_prepare_resampling`.
    """

    classifies: bool = False
    _allows_nan: bool = False
    _convergence_hint: str = ""
    """The warning message for a fit that has not converged."""
    _predictor_class: type[Predictor] = Predictor

    def prepare(self, x: DataLike, sample_weight: DataLike | None = None) -> Features:
        """Do the computation on `x` that every fit shares.

        Args:
            x: `(N, D)` or `(N,)` rows, as an array or a data frame.
            sample_weight: `(N,)` weights. A row of weight zero is excluded from every fit.

        Returns:
            The `features` argument of `fit`.

        Raises:
            ValueError: if `x` or `sample_weight` has an invalid shape or value.
        """
        learner, rows, weights, schema = self._validate_input(x, sample_weight)
        value = prepare_features(learner._refresh_cache_key(rows.high.shape, None), rows, weights)
        return Features(value, weights, rows.high.shape, type(self), *schema)

    @require_key
    def fit(
        self, key: Array, features: Features, y: DataLike, sample_weight: DataLike | None = None
    ) -> Predictor:
        """Fit the prepared rows. A fit that does not converge gives a `ConvergenceWarning`.

        Args:
            key: a random key.
            features: the result of `prepare`.
            y: `(N,)` or `(N, Y)` responses; for a classifier, labels or `(N, K)` probabilities.
            sample_weight: `(N,)` weights; by default those passed to `prepare`.

        Returns:
            The fitted predictor.

        Raises:
            ValueError: if `features` is from another learner, or `y` or `sample_weight` is invalid.
        """
        if not isinstance(features, Features) or features.learner_type is not type(self):
            raise ValueError(f"features must come from {type(self).__name__}'s prepare(x).")
        num_columns, num_rows = features.shape
        weights = validate_sample_weight(sample_weight, num_rows)
        if weights is None:
            weights = features.weights
        elif features.weights is not None:
            weights = validate_sample_weight(
                fill_unused_rows(weights, features.weights, 0), num_rows
            )
        self._check_rows(num_rows, weights)
        targets, encoding = encode_targets(y, num_rows, weights, self.classifies)
        learner = self._resolve_names(features.column_names)
        learner = learner._refresh_cache_key(features.shape, encoding.num_outputs)
        predictor = fit_prepared(
            key, learner, features.value, targets, weights, encoding, num_columns
        )
        if has_failed(predictor.converged):
            if larger_learner := increase_capacity(learner, features.value, targets, weights):
                return larger_learner.fit(jax.random.clone(key), features, y, sample_weight)
            warn_convergence(self._convergence_hint)
        return set_schema(predictor, features.column_names, features.requires_float64)

    # Hooks that run on the host, before tracing.

    def _check_rows(self, num_rows: int, weights: HostOrDeviceArray | None) -> None:
        """Raise `ValueError` if the learner does not support `num_rows` or `weights`."""

    def _resolve_names(self, names: ColumnNames | None) -> Self:
        """Replace the options that name columns by indices into `names`."""
        return self

    def _find_nan_columns(self, num_columns: int) -> np.ndarray:
        """Flag the columns that enter no arithmetic, which may contain NaN or any finite value."""
        return np.full(num_columns, self._allows_nan)

    def _measure_precision(
        self, rows: HostOrDeviceArray, weights: HostOrDeviceArray | None
    ) -> Precision:
        """Return the precision that the learner requires for `(N, D)` rows."""
        return get_smooth_precision(rows, weights)

    def _adapt_to_data(self, rows: HostOrDeviceArray, weights: HostOrDeviceArray | None) -> Self:
        """Check `(N, D)` rows further, and set the options that depend on them."""
        return self

    def _refresh_cache_key(self, shape: tuple[int, ...], num_outputs: int | None) -> "Learner":
        """Key any user-defined code on its current trace for rows of `shape`, which is `(D, N)`.

        If `num_outputs` is None, only the code that `_prepare` calls is traced.
        """
        return self

    def _supports_closed_form_loo(self, num_rows: int, num_columns: int) -> bool:
        """Return whether `_leave_one_out` is valid for data of this shape."""
        return False

    def _increase_capacity(
        self, features: Prepared, y: Array, weights: Array | None
    ) -> Self | None:
        """Return a learner with enough parameters for the concrete data, if its size is free."""
        return None

    # Hooks that are traced.

    @property
    def _is_shift_equivariant(self) -> bool:
        """Whether adding a constant to y adds it to the predictions, so that y may be centered."""
        return not self.classifies

    def _prepare(self, rows: DoubleWord, weights: Array | None) -> Prepared:
        raise NotImplementedError

    def _fit(self, key: Array, features: Prepared, y: Array, weights: Array | None) -> Model:
        raise NotImplementedError

    def _prepare_resampling(self, features: Prepared, y: Array, weights: Array | None) -> Shared:
        """Do the computation that all resamples share. Override it with `_fit_resample`."""
        return cast(Shared, (features, y))

    def _fit_resample(self, key: Array, shared: Shared, weights: Array) -> Model:
        """Fit the resample that has these row weights."""
        features, y = cast(tuple[Prepared, Array], shared)
        return self._fit(key, features, y, weights)

    def _leave_one_out(self, features: Prepared, y: Array, weights: Array) -> LeaveOneOutResult:
        raise NotImplementedError

    # Steps that all learners share.

    def _validate_input(self, x: DataLike, sample_weight: DataLike | None) -> ValidatedInput:
        array, names = validate_float_array("x", x), get_column_names(x)
        learner = self._resolve_names(names)
        allows_nan = combine_flags(learner._find_nan_columns(count_columns(array)))
        rows, weights = validate_data(
            array, sample_weight, allow_nan=allows_nan, allow_large=allows_nan, column_names=names
        )
        learner._check_rows(len(rows), weights)
        adapted_learner = learner._adapt_to_data(rows, weights)
        precision = learner._measure_precision(rows, weights)
        return ValidatedInput(
            adapted_learner,
            transfer_rows(x, rows, precision.requires_exact_rows, allows_nan),
            weights.copy() if isinstance(weights, np.ndarray) else weights,
            InputSchema(names, precision.requires_float64),
        )

    def _build_predictor(
        self,
        model: Model,
        targets: CenteredTargets,
        weights: Array | None,
        encoding: TargetEncoding,
        num_columns: int,
    ) -> Predictor:
        is_valid_input = jnp.isfinite(targets.values).all()
        if weights is not None:
            is_valid_input &= (weights >= 0).all() & (weights > 0).any()
        return construct_unchecked(
            self._predictor_class,
            model=model,
            origin=targets.origin,
            target_scale=targets.scale,
            converged=is_valid_input & model.has_converged(),
            encoding=encoding,
            num_columns=num_columns,
            allows_nan=combine_flags(self._find_nan_columns(num_columns)),
        )

    def _warn_if_not_converged(self, converged: Array) -> None:
        if has_failed(converged):
            warn_convergence(self._convergence_hint)


def fill_weights(weights: Array | None, values: Array) -> Array:
    """Return `weights`, or if it is None, a 1 for each row of `(..., N)` values."""
    return jnp.ones_like(values[0]) if weights is None else weights


def has_failed(converged: Array) -> bool:
    """Return whether any of `converged` is known to be False. A traced value is not."""
    return is_concrete(converged) and not np.asarray(converged).all()


def _cast_weights(weights: HostOrDeviceArray | None) -> Array | None:
    return None if weights is None else jnp.asarray(weights, get_float_dtype())


@jax.jit
@jax.default_matmul_precision("highest")
def prepare_features(
    learner: Learner, rows: DoubleWord, weights: HostOrDeviceArray | None
) -> PyTree:
    """Run `learner._prepare` on validated input."""
    return learner._prepare(rows, _cast_weights(weights))


@jax.jit(static_argnames=("encoding", "num_columns"))
def fit_prepared(
    key: Array,
    learner: Learner,
    features: PyTree,
    targets: DoubleWord,
    weights: HostOrDeviceArray | None,
    encoding: TargetEncoding,
    num_columns: int,
) -> Predictor:
    """Run `learner._fit` on centered targets, and return its predictor."""
    weights = _cast_weights(weights)
    centered = center_targets(targets, weights, learner._is_shift_equivariant)
    with jax.default_matmul_precision("highest"):
        model = learner._fit(key, features, centered.values, weights)
    return learner._build_predictor(model, centered, weights, encoding, num_columns)


def increase_capacity(
    learner: Learner, features: PyTree, targets: DoubleWord, weights: HostOrDeviceArray | None
) -> Learner | None:
    """Run `learner._increase_capacity` on centered targets."""
    weights = _cast_weights(weights)
    centered = center_targets(targets, weights, learner._is_shift_equivariant)
    return learner._increase_capacity(features, centered.values, weights)
