"""Evaluate a mixture, or a batch of mixtures, at new rows, in blocks that fit the memory budget."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial
from jaxtyping import PyTree

from jaxstat._core.execution import Executor, make_executor, map_items, map_rows
from jaxstat._core.execution.memory import check_device_memory
from jaxstat._core.numerics.double_word import DoubleWord
from jaxstat._core.tracing import get_float_dtype
from jaxstat._core.types import DataLike
from jaxstat._core.validation.input_schema import match_input, remove_schema
from jaxstat.mixture._data.validation import validate_rows
from jaxstat.mixture._protocol import Mixture, get_family

# Smaller blocks leave a CPU's vector lanes unused.
MIN_BLOCK_SIZE = 256


def compute_log_densities(log_joint: Array) -> Array:
    """Return each row's log density, from a `(..., K, N)` log joint."""
    return jax.nn.logsumexp(log_joint, -2)


def compute_responsibilities(log_joint: Array) -> Array:
    """Return each component's probability given the row, from a `(..., K, N)` log joint."""
    return jax.nn.softmax(log_joint, -2)


def find_most_probable(log_joint: Array) -> Array:
    """Return each row's most probable component, or -1 where the `(..., K, N)` input has NaN."""
    return jnp.where(jnp.isnan(log_joint).any(-2), -1, log_joint.argmax(-2))


def validate_new_rows(model: Mixture, x: DataLike, missing: bool | None) -> tuple[DoubleWord, int]:
    """Return `x` as `(N, D)` rows for `model`, and a bound on the missing values per row."""
    rows, _, max_missing = validate_rows(match_input(x, model), None, missing)
    if rows.shape[1] == model.dim:
        return DoubleWord.split(rows), max_missing
    message = f"x has shape {np.shape(x)}, but the model requires shape (rows, {model.dim})."
    if len(rows) == model.dim and rows.shape[1] == 1:
        message += " Pass one row as (1, D)."
    elif len(rows) == model.dim:
        message += " Transpose it, so that each row is one observation."
    raise ValueError(message)


def check_result_memory(values_per_row: int, rows: DoubleWord, model: Mixture) -> None:
    """Raise `ValueError` if the results for `rows` exceed the device's memory."""
    num_rows = len(rows.high)
    required_bytes = values_per_row * num_rows * get_float_dtype().itemsize
    description = f"The result for {num_rows:,} rows"
    check_device_memory(required_bytes, description, "Use fewer rows or draws.", model)


def evaluate_rows(
    reduce: Callable[..., Array],
    model: Mixture,
    x: DataLike,
    missing: bool | None,
    reduce_args: tuple[Array, ...] = (),
    memory_budget: int | None = None,
) -> Array:
    """Return `reduce(log_joint, *reduce_args)` for the `(..., K, N)` log joint of the rows `x`."""
    rows, max_missing = validate_new_rows(model, x, missing)
    single_row = jax.ShapeDtypeStruct((*model.log_weights.shape, 1), np.float32)
    check_result_memory(2 * jax.eval_shape(reduce, single_row, *reduce_args).size, rows, model)
    executor = make_executor(model, rows, memory_budget=memory_budget)
    return _evaluate_rows(reduce, remove_schema(model), rows, reduce_args, max_missing, executor)


@functools.partial(jax.jit, static_argnames=("reduce", "max_missing", "executor"))
def _evaluate_rows(
    reduce: Callable[..., Array],
    model: Mixture,
    rows: DoubleWord,
    reduce_args: tuple[Array, ...],
    max_missing: int,
    executor: Executor,
) -> Array:
    def combine(log_joint: Array) -> Array:
        return reduce(log_joint.reshape(*model.log_weights.shape, -1), *reduce_args)

    bind = get_family(model).bind_log_joint
    values_per_row = 2 * model.num_components
    return map_models_and_rows(bind, combine, values_per_row, model, rows, max_missing, executor)


def map_models_and_rows[Model: Mixture](
    bind: Callable[[Model], Partial],
    combine: Callable[[PyTree], PyTree],
    values_per_row: int,
    model: Model,
    rows: DoubleWord,
    max_missing: int,
    executor: Executor,
) -> PyTree:
    """Evaluate each model of a batch on each block of `(N, D)` rows, and `combine` over models.

    Args:
        bind: maps models on one leading axis to a batch of functions of
            `(rows, observed_mask, max_missing)`.
        values_per_row: the workspace of `combine`, in scalars per model and row.
    """
    batch_rank = model.log_weights.ndim - 1
    models = jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[batch_rank:]), model)
    functions, rows = bind(models), jax.tree.map(jnp.transpose, rows)
    observed_mask = ~jnp.isnan(rows.high) if max_missing else None
    if observed_mask is not None:
        rows = jax.tree.map(lambda leaf: jnp.where(observed_mask, leaf, 0), rows)

    # Many models are evaluated in batches, so that a block keeps at least MIN_BLOCK_SIZE rows.
    num_models, itemsize = len(models.log_weights), model.dtype.itemsize
    pair_bytes = (16 + 4 * max_missing) * model.num_components * model.dim * itemsize
    block_size = max(
        executor.get_batch_size(num_models * pair_bytes),
        min(executor.get_batch_size(num_models * values_per_row * itemsize), MIN_BLOCK_SIZE),
    )

    def evaluate_block(block: tuple[DoubleWord, Array | None]) -> PyTree:
        def evaluate_model(function: Partial) -> PyTree:
            return function(*block, max_missing)

        item_bytes = pair_bytes * block_size
        return combine(map_items(evaluate_model, functions, executor, item_bytes=item_bytes))

    return map_rows(evaluate_block, (rows, observed_mask), executor, block_size=block_size)
