"""Any model that an Optax optimizer can train."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import PyTree

from jaxstat._core.numerics.double_word import DoubleWord
from jaxstat._core.pytree import pytree, replace, static
from jaxstat._core.tracing import get_float_dtype
from jaxstat._core.types import HostOrDeviceArray
from jaxstat._core.user_code.callables import (
    StaticValue,
    accepts_arguments,
    call_user_function,
    make_static_value,
)
from jaxstat._core.validation.arguments import validate_integer
from jaxstat.learners._learner import Learner, fill_weights
from jaxstat.learners._model import Model, is_all_finite
from jaxstat.learners._precision import Precision
from jaxstat.learners._user_learner import make_probe_arguments, to_user_rows, to_user_targets


class Optimizer(Protocol):
    """The interface of `optax.GradientTransformation`, without importing Optax."""

    @property
    def init(self) -> Callable[..., PyTree]: ...

    @property
    def update(self) -> Callable[..., tuple[PyTree, PyTree]]: ...


@pytree
class TrainedModel(Model):
    """A user-defined function with its trained parameters."""

    parameters: PyTree
    apply: StaticValue = static()
    classifies: bool = static()

    def __call__(self, rows: DoubleWord) -> Array:
        x = rows.rounded().T
        outputs = self.apply(self.parameters, x).reshape(len(x), -1).T.astype(get_float_dtype())
        return jax.nn.softmax(outputs, axis=0) if self.classifies else outputs

    def has_converged(self) -> Array:
        return is_all_finite(self.parameters)

    def refresh_cache_key(self, rows: DoubleWord) -> Model:
        x = jax.ShapeDtypeStruct(rows.high.shape[::-1], rows.high.dtype)
        return replace(self, apply=make_static_value(self.apply.value, self.parameters, x))


class _GradientLearner(Learner[Array, tuple[Array, Array]]):
    _is_shift_equivariant = False
    _convergence_hint = (
        "Training diverged to NaN or infinity: reduce the learning rate, or scale x and y."
    )

    def _measure_precision(
        self, rows: HostOrDeviceArray, weights: HostOrDeviceArray | None
    ) -> Precision:
        return Precision()  # User-defined code always receives rounded rows.


@pytree
class Gradient(_GradientLearner):
    """Train a user-defined model by minimizing its weighted mean loss.

    Args:
        init: `(key, x) -> parameters`, or `key -> parameters`.
        apply: `(parameters, x) -> outputs` for `(N, D)` rows; for a classifier, `(N, K)` logits.
        loss: `(outputs, y) -> losses`, such as `optax.squared_error`. A classifier's y is one-hot,
            as `optax.softmax_cross_entropy` expects.
        optimizer: an Optax optimizer.
        num_steps: the number of optimizer steps.
        batch_size: rows per step, sampled in proportion to their weights; by default all rows.
        classifies: whether `apply` returns class logits.

    Raises:
        ValueError: if a function is not callable, or an option is invalid.
    """

    init: StaticValue = static()
    apply: StaticValue = static()
    loss: StaticValue = static()
    optimizer: StaticValue = static()
    num_steps: int = static()
    batch_size: int | None = static()
    classifies: bool = static()

    def __init__(
        self,
        init: Callable[[Array, Array], PyTree] | Callable[[Array], PyTree],
        apply: Callable[[PyTree, Array], Array],
        loss: Callable[[Array, Array], Array],
        optimizer: Optimizer,
        *,
        num_steps: int = 1000,
        batch_size: int | None = None,
        classifies: bool = False,
    ) -> None:
        for name, function in {"init": init, "apply": apply, "loss": loss}.items():
            if not callable(function):
                raise ValueError(f"{name} must be a function, not a {type(function).__name__}.")
        if not hasattr(optimizer, "update"):
            raise ValueError("optimizer must be an Optax optimizer, such as optax.adam(0.01).")
        vars(self).update(
            init=StaticValue(init),
            apply=StaticValue(apply),
            loss=StaticValue(loss),
            optimizer=StaticValue(optimizer),
            num_steps=validate_integer("num_steps", num_steps),
            batch_size=None if batch_size is None else validate_integer("batch_size", batch_size),
            classifies=bool(classifies),
        )

    def __repr__(self) -> str:
        return f"Gradient(num_steps={self.num_steps}, batch_size={self.batch_size})"

    def _refresh_cache_key(self, shape: tuple[int, ...], num_outputs: int | None) -> Learner:
        if num_outputs is None:
            return _TracedGradient(None, self.classifies)
        trainer = _Trainer(
            init=self.init.value,
            apply=self.apply.value,
            loss=self.loss.value,
            optimizer=self.optimizer.value,
            num_steps=self.num_steps,
            batch_size=self.batch_size,
            classifies=self.classifies,
        )
        arguments = make_probe_arguments(shape, num_outputs)
        static_trainer = make_static_value(trainer, *arguments, probe=trainer.probe, is_stored=True)
        return _TracedGradient(static_trainer, self.classifies)


@pytree
class _TracedGradient(_GradientLearner):
    """A `Gradient` whose functions are keyed on their trace, for passing to `jit`."""

    trainer: StaticValue | None = static()
    """Wraps a `_Trainer`. It is None in `prepare`, which runs no user-defined code."""
    classifies: bool = static()

    def _prepare(self, rows: DoubleWord, weights: Array | None) -> Array:
        return to_user_rows(rows, weights)

    def _fit(self, key: Array, features: Array, y: Array, weights: Array | None) -> TrainedModel:
        assert self.trainer is not None
        parameters = self.trainer(key, features, y, fill_weights(weights, y))
        return TrainedModel(parameters, StaticValue(self.trainer.current.apply), self.classifies)


class _Batch(NamedTuple):
    x: Array
    y: Array
    weights: Array


class _TrainingState(NamedTuple):
    parameters: PyTree
    optimizer_state: PyTree


@dataclasses.dataclass(frozen=True)
class _Trainer:
    """Maps a key, `(N, D)` rows, `(K, N)` targets and weights to trained parameters."""

    init: Callable[..., PyTree]
    apply: Callable[[PyTree, Array], Array]
    loss: Callable[[Array, Array], Array]
    optimizer: Optimizer
    num_steps: int
    batch_size: int | None
    classifies: bool

    def __call__(self, key: Array, x: Array, y: Array, weights: Array) -> PyTree:
        # An unused row is replaced, so that it cannot overflow the model and give a NaN gradient.
        indices = jnp.where(weights > 0, jnp.arange(len(weights)), weights.argmax())
        data = _Batch(x[indices], to_user_targets(y, self.classifies)[indices], weights)
        init_key, batch_key = jax.random.split(key)
        cumulative_weights = jnp.cumsum(weights)

        def sample_batch(step: Array) -> _Batch:
            if self.batch_size is None:
                return data
            uniforms = jax.random.uniform(jax.random.fold_in(batch_key, step), (self.batch_size,))
            thresholds = uniforms * cumulative_weights[-1]
            rows = jnp.searchsorted(cumulative_weights[:-1], thresholds, "right")
            return _Batch(data.x[rows], data.y[rows], jnp.ones(self.batch_size))

        state, _ = lax.scan(
            lambda state, step: (self._run_step(state, sample_batch(step)), None),
            self._initialize_state(init_key, data.x),
            jnp.arange(self.num_steps),
        )
        return state.parameters

    def probe(self, key: Array, x: Array, y: Array, weights: Array) -> _TrainingState:
        """Run one step, which calls every user-defined function and traces faster than training."""
        batch = _Batch(x, to_user_targets(y, self.classifies), weights)
        if self.batch_size is not None:
            batch = jax.tree.map(lambda a: jnp.zeros((self.batch_size, *a.shape[1:])), batch)
        return self._run_step(self._initialize_state(key, x), batch)

    def _initialize_state(self, key: Array, x: Array) -> _TrainingState:
        arguments = (key, x) if accepts_arguments(self.init, 2) else (key,)
        parameters = call_user_function("init function", self.init, *arguments)
        parameters = jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), parameters)
        return _TrainingState(parameters, self.optimizer.init(parameters))

    def _run_step(self, state: _TrainingState, batch: _Batch) -> _TrainingState:
        import optax

        def objective(parameters: PyTree) -> Array:
            return self._compute_mean_loss(parameters, batch)

        value, grad = jax.value_and_grad(objective)(state.parameters)
        updates, optimizer_state = optax.with_extra_args_support(self.optimizer).update(
            grad,
            state.optimizer_state,
            state.parameters,
            value=value,
            grad=grad,
            value_fn=objective,
        )
        return _TrainingState(optax.apply_updates(state.parameters, updates), optimizer_state)

    def _compute_mean_loss(self, parameters: PyTree, batch: _Batch) -> Array:
        outputs, y = call_user_function("apply function", self.apply, parameters, batch.x), batch.y
        if outputs.size != y.size or outputs.shape[:1] != y.shape[:1]:
            raise ValueError(f"apply returns shape {outputs.shape}, but y has shape {y.shape}.")

        # The loss is applied per row, so that one that averages over rows is weighted too.
        def compute_row_loss(output: Array, target: Array) -> Array:
            return jnp.sum(call_user_function("loss", self.loss, output[None], target[None]))

        losses = jax.vmap(compute_row_loss)(outputs.reshape(y.shape), y)
        return jnp.average(losses, weights=batch.weights)
