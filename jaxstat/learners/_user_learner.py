"""Adapters that give a user-defined learner and its predictor the built-in interfaces."""

import functools
from collections.abc import Callable
from typing import NamedTuple, Protocol, cast, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PyTree

from jaxstat._core.data.origin import compute_origin_and_range
from jaxstat._core.numerics.double_word import DoubleWord
from jaxstat._core.pytree import pytree, replace, static
from jaxstat._core.tracing import get_float_dtype
from jaxstat._core.types import HostOrDeviceArray
from jaxstat._core.user_code.callables import StaticValue, call_user_function, make_static_value
from jaxstat._core.user_code.programs import call_with_copied_constants
from jaxstat.learners._learner import Learner, fill_weights
from jaxstat.learners._model import Model, is_all_finite
from jaxstat.learners._precision import Precision


@runtime_checkable
class LearnerLike(Protocol):
    """A built-in learner, or any object with these methods. A classifier sets `classifies`."""

    def prepare(self, x: Array, sample_weight: Array, /) -> PyTree:
        """Return the features that all fits to `(N, D)` rows share."""
        ...

    def fit(self, key: Array, features: PyTree, y: Array, sample_weight: Array, /) -> PyTree:
        """Return a callable pytree, or one with `predict` or `predict_proba`."""
        ...


def validate_learner(learner: LearnerLike) -> Learner:
    """Return a built-in learner unchanged, and a user-defined learner in an adapter."""
    if isinstance(learner, Learner):
        return learner
    if isinstance(learner, type):
        raise ValueError(f"learner must be an instance, such as {learner.__name__}().")
    if not all(callable(getattr(learner, name, None)) for name in ("prepare", "fit")):
        raise ValueError(
            f"A {type(learner).__name__} is not a learner: it needs prepare(x, sample_weight) and "
            "fit(key, features, y, sample_weight), written in JAX."
        )
    return UserLearnerAdapter(StaticValue(learner), bool(getattr(learner, "classifies", False)))


class ProbeArguments(NamedTuple):
    """The abstract arguments with which user-defined training code is traced for its cache key."""

    key: jax.ShapeDtypeStruct
    x: jax.ShapeDtypeStruct
    y: jax.ShapeDtypeStruct
    weights: jax.ShapeDtypeStruct


def make_probe_arguments(shape: tuple[int, ...], num_outputs: int) -> ProbeArguments:
    """Return a key, `(N, D)` x, `(K, N)` y and weights, for rows whose `shape` is `(D, N)`."""
    (num_columns, num_rows), dtype = shape, get_float_dtype()
    return ProbeArguments(
        jax.eval_shape(jax.random.key, 0),
        jax.ShapeDtypeStruct((num_rows, num_columns), dtype),
        jax.ShapeDtypeStruct((num_outputs, num_rows), dtype),
        jax.ShapeDtypeStruct((num_rows,), dtype),
    )


def to_user_rows(rows: DoubleWord, weights: Array | None) -> Array:
    """Return `(N, D)` rows in the working precision, with finite values in unused rows."""
    return compute_origin_and_range(rows, weights)[0].rounded().T


def to_user_targets(y: Array, classifies: bool) -> Array:
    """Return `(K, N)` targets as `(N, K)`, or as `(N,)` for a single response."""
    return y[0] if len(y) == 1 and not classifies else y.T


@pytree
class UserPredictorAdapter(Model):
    """A user-defined predictor as a `Model`."""

    predictor: PyTree
    classifies: bool = static()

    def __call__(self, rows: DoubleWord) -> Array:
        return call_with_copied_constants(UserPredictorAdapter._predict, self, rows)

    def _predict(self, rows: DoubleWord) -> Array:
        name, x = "predict_proba" if self.classifies else "predict", rows.rounded().T
        method = cast(Callable[[Array], Array], getattr(self.predictor, name, self.predictor))
        outputs = call_user_function("predictor", method, x)
        if jnp.shape(outputs)[:1] != (len(x),):
            raise ValueError(f"The predictor returns shape {jnp.shape(outputs)} for {len(x)} rows.")
        return jnp.asarray(outputs, get_float_dtype()).reshape(len(x), -1).T

    def has_converged(self) -> Array:
        return is_all_finite(self.predictor)

    def refresh_cache_key(self, rows: DoubleWord) -> Model:
        cache_key = make_static_value(UserPredictorAdapter._predict, self, rows)
        return _TracedUserPredictor(self.predictor, self.classifies, cache_key)


@pytree
class _TracedUserPredictor(UserPredictorAdapter):
    cache_key: StaticValue = static()
    """Differs between predictors that trace to different programs."""


@pytree
class UserLearnerAdapter(Learner[PyTree, PyTree]):
    """A user-defined learner as a `Learner`."""

    learner: StaticValue = static()
    classifies: bool = static()
    _is_shift_equivariant = False
    _convergence_hint = "The learner's fit contains NaN or infinite values."

    def _measure_precision(
        self, rows: HostOrDeviceArray, weights: HostOrDeviceArray | None
    ) -> Precision:
        return Precision()  # User-defined code always receives rounded rows.

    def _refresh_cache_key(self, shape: tuple[int, ...], num_outputs: int | None) -> Learner:
        learner = self.learner.value

        def probe(key: Array, x: Array, y: Array, weights: Array) -> PyTree:
            features = call_user_function("learner", learner.prepare, x, weights)
            if num_outputs is None:
                return features
            model = _fit_user_learner(learner, self.classifies, key, features, y, weights)
            return jax.tree.leaves(model), model._predict(DoubleWord(x.T, None))

        arguments = make_probe_arguments(shape, num_outputs or 1)
        return replace(
            self, learner=make_static_value(learner, *arguments, probe=probe, is_stored=True)
        )

    def _prepare(self, rows: DoubleWord, weights: Array | None) -> PyTree:
        x, prepare = to_user_rows(rows, weights), self.learner.current.prepare
        return call_with_copied_constants(prepare, x, fill_weights(weights, rows.high))

    def _fit(self, key: Array, features: PyTree, y: Array, weights: Array | None) -> Model:
        fit = functools.partial(_fit_user_learner, self.learner.current, self.classifies)
        return call_with_copied_constants(fit, key, features, y, fill_weights(weights, y))


def _fit_user_learner(
    learner: LearnerLike, classifies: bool, key: Array, features: PyTree, y: Array, weights: Array
) -> UserPredictorAdapter:
    y = to_user_targets(y, classifies)
    predictor = call_user_function("learner", learner.fit, key, features, y, weights)
    leaves = jax.tree.leaves(predictor)
    if not all(isinstance(leaf, HostOrDeviceArray) or np.isscalar(leaf) for leaf in leaves):
        raise ValueError(
            "fit must return a pytree of arrays with a predict method, such as a NamedTuple, "
            f"or a jax.tree_util.Partial; it returned a {type(predictor).__name__}."
        )
    return UserPredictorAdapter(predictor, classifies)
