"""The decomposition of a learner's squared error into bias, variance and noise."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxstat._core.execution import Executor, make_executor, map_items
from jaxstat._core.numerics.double_word import DoubleWord
from jaxstat._core.numerics.variates import to_threefry_key
from jaxstat._core.pytree import pytree
from jaxstat._core.table import Table, TableMixin
from jaxstat._core.tracing import is_concrete
from jaxstat._core.types import ArrayLike, DataLike
from jaxstat._core.user_code.callables import StaticValue, call_user_function, make_static_value
from jaxstat._core.validation.arguments import require_key, validate_integer
from jaxstat._core.validation.arrays import downcast_array, validate_data
from jaxstat._core.validation.frames import get_column_names, select_columns
from jaxstat.ensemble._bag_result import Bag
from jaxstat.ensemble._bagging import bag
from jaxstat.ensemble._out_of_bag import check_out_of_bag_coverage
from jaxstat.learners._learner import Learner
from jaxstat.learners._target_encoding import encode_targets
from jaxstat.learners._training import train_predictor, validate_problem
from jaxstat.learners._user_learner import LearnerLike, validate_learner
from jaxstat.resample import Scheme


@pytree
class Decomposition(TableMixin):
    """The terms of the squared error at each point, summed over the responses or classes."""

    error: Array
    """Measured against observed responses."""
    variance: Array
    bias_and_noise: Array
    bias_squared: Array | None
    """None for observed data, in which it is not identifiable separately from the noise."""
    noise: Array | None

    @property
    def table(self) -> Table:
        """One row per point."""
        terms = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        columns = {name: values for name, values in terms.items() if values is not None}
        return self._make_table(range(len(self.error)), columns)

    def _is_unbatched(self) -> bool:
        return self.error.ndim == 1

    def __repr__(self) -> str:
        if not isinstance(self.error, jax.Array) or not is_concrete(self):
            return "Decomposition(...)"
        names = ["error", "variance"]
        names += ["bias_and_noise"] if self.noise is None else ["bias_squared", "noise"]
        means = (f"{name}={jnp.nanmean(getattr(self, name)):.4g}" for name in names)
        return f"Decomposition(mean {', '.join(means)})"


@require_key
def bias_variance(
    key: Array,
    learner: LearnerLike,
    x: DataLike | Callable[[Array], Array],
    y: DataLike | Callable[[Array, Array], Array],
    *,
    truth: Callable[[Array], Array] | None = None,
    at: DataLike | None = None,
    num_repeats: int = 200,
    scheme: Scheme | None = None,
    sample_weight: ArrayLike | None = None,
    memory_budget: float | None = None,
) -> Decomposition:
    """Decompose a learner's squared error, on simulated or on observed data.

    Args:
        key, learner, memory_budget: as for `bag`.
        x: the training rows; in a simulation, alternatively a function `key -> x` that draws them.
        y: the observed responses, or a simulator `(key, x) -> y`.
        truth: in a simulation, the function `x -> E[y | x]`.
        at: in a simulation, the test points; by default the fixed `x`.
        num_repeats: the number of simulated data sets, or of resamples of the observed one.
        scheme, sample_weight: for observed data, as for `bag`.

    Returns:
        The terms at each point. An observed row is measured by the fits for which it is out of
        bag, and is NaN if there are none.

    Raises:
        ValueError: if arguments for simulated and for observed data are mixed.
    """
    num_repeats = validate_integer("num_repeats", num_repeats, 2)
    if callable(y):
        if not callable(truth) or (at is None and callable(x)):
            raise ValueError("A simulation requires truth, x -> E[y | x]; and at, if x is random.")
        if scheme is not None or sample_weight is not None:
            raise ValueError("scheme and sample_weight are for observed data, not a simulator.")
        key, executor = to_threefry_key(key), make_executor(key, memory_budget=memory_budget)
        return _decompose_simulated(key, learner, x, y, truth, at, num_repeats, executor)
    if truth is not None or at is not None or callable(x):
        raise ValueError("truth, at and a random x require y to be a simulator, (key, x) -> y.")
    fits = bag(
        key,
        learner,
        x,
        y,
        num_resamples=num_repeats,
        scheme=scheme,
        sample_weight=sample_weight,
        memory_budget=memory_budget,
    )
    rows, targets = fits._validate_training_data(x, y)
    result, num_members = _decompose_out_of_bag(fits._refresh_cache_key(rows), rows, targets)
    check_out_of_bag_coverage(num_members, fits.model)
    return result


@jax.jit
def _decompose_out_of_bag(
    fits: Bag, rows: DoubleWord, targets: DoubleWord
) -> tuple[Decomposition, Array]:
    moments = fits.model.compute_out_of_bag_moments(rows, targets - fits.origin[:, None])
    error, bias_and_noise = moments.mean_square.sum(0), (moments.mean**2).sum(0)
    variance = jnp.maximum(error - bias_and_noise, 0)
    return Decomposition(error, variance, bias_and_noise, None, None), moments.num_members


class _Simulator(NamedTuple):
    """The user's functions, each keyed on what it computes."""

    sample_x: StaticValue | None
    sample_y: StaticValue
    truth: StaticValue


def _decompose_simulated(
    key: Array,
    user_learner: LearnerLike,
    x: DataLike | Callable[[Array], Array],
    sample_y: Callable[[Array, Array], Array],
    truth: Callable[[Array], Array],
    at: DataLike | None,
    num_repeats: int,
    executor: Executor,
) -> Decomposition:
    names = get_column_names(at if callable(x) else x)
    learner = validate_learner(user_learner)._resolve_names(names)
    if callable(x):
        fixed_x, sample_x = None, call_user_function("function x", make_static_value, x, key)
        example_x = cast(Array, jax.eval_shape(sample_x, key))
    else:
        fixed_x = example_x = _validate_points("x", x, learner)
        learner, sample_x = learner._adapt_to_data(fixed_x.reshape(len(fixed_x), -1), None), None
    test_x = example_x if at is None else _validate_points("at", select_columns(at, names, "at"))

    def trace_both_calls(key: Array, train_x: Array, test_x: Array) -> tuple[Array, Array]:
        return sample_y(key, train_x), sample_y(jax.random.clone(key), test_x)

    def make_static_sampler() -> StaticValue:
        return make_static_value(sample_y, key, example_x, test_x, probe=trace_both_calls)

    simulator = _Simulator(
        sample_x,
        call_user_function("simulator", make_static_sampler),
        call_user_function("truth", make_static_value, truth, test_x),
    )
    num_rows, example_y = example_x.shape[0], jax.eval_shape(simulator.sample_y, key, example_x)
    num_outputs = sum(leaf.size for leaf in jax.tree.leaves(example_y)) // num_rows
    learner = learner._refresh_cache_key((example_x.size // num_rows, num_rows), num_outputs)
    result, converged = _run_simulation(
        key, learner, fixed_x, test_x, simulator, num_repeats, executor
    )
    learner._warn_if_not_converged(converged)
    return result


def _validate_points(name: str, x: DataLike, learner: Learner | None = None) -> Array:
    """Return rows in the working precision, in which the simulator receives them."""
    rows, _ = validate_data(x, name=name)
    if learner is not None and learner._measure_precision(rows, None).requires_float64:
        raise ValueError(
            f"The simulator receives {name} in float32, which cannot resolve the differences that "
            "the learner uses: center or difference its columns, or turn on jax_enable_x64."
        )
    rows = rows.reshape(np.shape(x))
    return downcast_array(name, rows) if isinstance(rows, np.ndarray) else rows


@jax.jit(static_argnames=("simulator", "num_repeats", "executor"))
def _run_simulation(
    key: Array,
    learner: Learner,
    fixed_x: Array | None,
    test_x: Array,
    simulator: _Simulator,
    num_repeats: int,
    executor: Executor,
) -> tuple[Decomposition, Array]:
    """Also return whether each fit converged."""

    def compute_test_targets(name: str, function: StaticValue, *keys: Array) -> DoubleWord:
        values = call_user_function(name, function, *keys, test_x)
        targets, _ = encode_targets(values, len(test_x), None, learner.classifies)
        return targets

    true_mean = compute_test_targets("truth", simulator.truth)

    def run_repeat(index: Array) -> tuple[Array, Array, Array]:
        x_key, y_key, fit_key, test_key = jax.random.split(jax.random.fold_in(key, index), 4)
        sample_x = simulator.sample_x
        x = fixed_x if sample_x is None else call_user_function("function x", sample_x, x_key)
        y = call_user_function("simulator", simulator.sample_y, y_key, x)
        adapted, rows, targets, weights, encoding, _ = validate_problem(
            learner, cast(Array, x), y, None
        )
        fit = train_predictor(fit_key, adapted, rows, targets, weights, encoding)
        outputs = fit.model.predict_in_batches(fit._validate_rows(test_x), executor)
        estimation_error = outputs - (true_mean - fit.origin[:, None])
        residual = compute_test_targets("simulator", simulator.sample_y, test_key) - true_mean
        return estimation_error, residual, fit.converged

    errors, residuals, converged = map_items(
        run_repeat, num_repeats, executor, description="repeats"
    )
    bias_squared, noise = (errors.mean(0) ** 2).sum(0), (residuals**2).mean(0).sum(0)
    result = Decomposition(
        error=((errors - residuals) ** 2).mean(0).sum(0),
        variance=errors.var(0).sum(0),
        bias_and_noise=bias_squared + noise,
        bias_squared=bias_squared,
        noise=noise,
    )
    return result, converged
