"""A Gaussian mixture given some of its columns: mixture regression and imputation."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from jaxstat._core.execution import Executor, make_executor
from jaxstat._core.execution.memory import check_device_memory
from jaxstat._core.numerics import lapack, linalg
from jaxstat._core.numerics.double_word import DoubleWord
from jaxstat._core.pytree import count_bytes, replace, tree_where
from jaxstat._core.types import DataLike, HostOrDeviceArray
from jaxstat._core.validation.arguments import validate_integer
from jaxstat._core.validation.arrays import check_values, validate_float_array
from jaxstat._core.validation.frames import get_labels, is_frame
from jaxstat._core.validation.input_schema import match_input, remove_schema, set_schema
from jaxstat.mixture._gaussian.density import (
    GaussianParameters,
    evaluate_components,
    get_conditional_std,
)
from jaxstat.mixture._model.prediction import (
    check_result_memory,
    map_models_and_rows,
    validate_new_rows,
)


def condition_on_columns[Model: GaussianParameters](
    model: Model, columns: int | str | Sequence[int | str], values: DataLike
) -> Model:
    """See `GaussianMixture.condition`."""
    indices = tuple(_find_column(model, label) for label in np.ravel(np.asarray(columns, object)))
    if not 0 < len(indices) == len(set(indices)) < model.dim or max(indices) >= model.dim:
        raise ValueError(f"columns must be some, but not all, of 0 to {model.dim - 1}, once each.")
    known_names = model.names and tuple(model.names[index] for index in indices)
    schema = set_schema(model, known_names, model.requires_float64)
    has_column_axis = is_frame(values)
    values = validate_float_array("values", match_input(values, schema, name="values"))
    has_column_axis |= np.ndim(columns) > 0 and values.shape[-1:] == (1,)
    if len(indices) == 1 and not has_column_axis:
        values = values[..., None]
    if values.ndim not in (1, 2) or values.shape[-1] != len(indices):
        raise ValueError(
            f"values has shape {values.shape}, but columns has {len(indices)} entries."
        )
    check_values("values", values, np.isfinite, "finite; impute takes rows with NaN")
    required_bytes = 2 * values[..., 0].size * count_bytes(model)
    hint = "Pass fewer rows, or use impute for the means."
    check_device_memory(required_bytes, "One mixture per row", hint, model)
    conditional = _condition(remove_schema(model), DoubleWord.split(values), indices)
    names = model.names and tuple(name for j, name in enumerate(model.names) if j not in indices)
    return set_schema(conditional, names)


def _find_column(model: GaussianParameters, column: object) -> int:
    if not isinstance(column, str):
        return validate_integer("columns", column, 0)
    if column not in (model.names or ()):
        raise ValueError(f"columns contains {column!r}, but the model's names are {model.names}.")
    return (model.names or ()).index(column)


@functools.partial(jax.jit, static_argnames="indices")
def _condition[Model: GaussianParameters](
    model: Model, values: DoubleWord, indices: tuple[int, ...]
) -> Model:
    condition = functools.partial(_condition, indices=indices)
    if model.log_weights.ndim > 1:
        return jax.vmap(condition, (0, None))(model, values)
    if values.high.ndim > 1:
        return jax.vmap(condition, (None, 0))(model, values)
    order = np.r_[indices, np.delete(np.arange(model.dim), indices)]
    observed_slice, unobserved_slice = np.s_[: len(indices)], np.s_[len(indices) :]
    locations, factors = model.locations[:, order], model.cholesky_factors
    if model.structure.is_isotropic:
        known_factors = unknown_factors = factors
    elif not model.structure.is_dense:
        known_factors, unknown_factors = (
            factors[:, order[observed_slice]],
            factors[:, order[unobserved_slice]],
        )
    else:
        factors = jax.vmap(triangularize)(factors[:, order])
        known_factors, unknown_factors = (
            factors[:, observed_slice, observed_slice],
            factors[:, unobserved_slice, unobserved_slice],
        )
    marginal = replace(
        model, locations=locations[:, observed_slice], cholesky_factors=known_factors
    )
    log_joint, whitened = evaluate_components(marginal, values[:, None])
    means = locations[:, unobserved_slice]
    if model.structure.is_dense:
        means += linalg.dot(factors[:, unobserved_slice, observed_slice], whitened)[..., 0]
    log_weights = jax.nn.log_softmax(log_joint[:, 0])
    return replace(
        model, log_weights=log_weights, locations=means, cholesky_factors=unknown_factors
    )


def triangularize(matrix: Array) -> Array:
    """Return the Cholesky factor of `matrix @ matrix.T`, without forming that product."""
    upper = lapack.qr(matrix.T, mode="r")
    return upper.T * jnp.sign(jnp.diagonal(upper))[None]


def impute_rows(
    model: GaussianParameters,
    x: DataLike,
    missing: bool | None,
    is_pooled: bool,
    memory_budget: int | None = None,
) -> HostOrDeviceArray:
    """Replace NaN in `x` by conditional means, averaged over a batch of models if `is_pooled`."""
    rows, max_missing = validate_new_rows(model, x, missing)
    num_results = 1 if is_pooled else model.log_weights[..., 0].size
    check_result_memory(4 * model.dim * num_results, rows, model)
    executor = make_executor(model, rows, memory_budget=memory_budget)
    imputed, min_std = _impute(remove_schema(model), rows, max_missing, is_pooled, executor)
    values = imputed.export(min_std)
    if model.names and is_frame(x):  # The fitted columns, in their order in `x`.
        labels = get_labels(x)
        values = values[..., np.argsort([labels.index(name) for name in model.names])]
    return values.reshape(values.shape[:-1]) if np.ndim(x) == 1 else values


@functools.partial(jax.jit, static_argnames=("max_missing", "is_pooled", "executor"))
def _impute(
    model: GaussianParameters,
    rows: DoubleWord,
    max_missing: int,
    is_pooled: bool,
    executor: Executor,
) -> tuple[DoubleWord, Array]:
    def bind(models: GaussianParameters) -> Partial:
        return Partial(_compute_conditional_means, models, linalg.inverse(models.cholesky_factors))

    def combine(means: DoubleWord) -> DoubleWord:
        return means[:1] + (means - means[:1]).mean(0, keepdims=True) if is_pooled else means

    means = map_models_and_rows(bind, combine, 8 * model.dim, model, rows, max_missing, executor)
    means = jax.tree.map(lambda leaf: leaf.mT, means)
    low = jnp.zeros_like(rows.high) if rows.low is None else rows.low
    observed = DoubleWord(rows.high, low)[None]
    imputed = tree_where(jnp.isnan(observed.high), means, observed)
    shape = (*(() if is_pooled else model.log_weights.shape[:-1]), *rows.high.shape)
    min_std = get_conditional_std(model).reshape(-1, model.dim).min(0)
    return jax.tree.map(lambda leaf: leaf.reshape(shape), imputed), jnp.broadcast_to(min_std, shape)


def _compute_conditional_means(
    model: GaussianParameters,
    whitening: Array,
    rows: DoubleWord,
    observed_mask: Array | None,
    max_missing: int,
) -> DoubleWord:
    log_joint, whitened = evaluate_components(model, rows, observed_mask, max_missing, whitening)
    # Offsets from each row's most probable component keep their precision in distant clusters.
    origins = jax.tree.map(jnp.transpose, model.locations[log_joint.argmax(0)])
    offsets = model.locations[..., None] - origins[None]
    offsets += linalg.multiply(model.cholesky_factors, whitened)
    return origins + (jax.nn.softmax(log_joint, 0)[:, None] * offsets).sum(0)
