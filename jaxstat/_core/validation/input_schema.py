"""What a model records about the input it was fitted to, and the rule for its later input."""

import jax
import numpy as np

from jaxstat._core.pytree import SCHEMA_DEFAULTS, InputSchemaMixin, construct_unchecked
from jaxstat._core.tracing import get_float_dtype, is_concrete
from jaxstat._core.validation.arrays import validate_float_array
from jaxstat._core.validation.frames import (
    ColumnNames,
    get_column_names,
    is_frame,
    is_series,
    select_columns,
)

# Traced input is rejected if float32 rounding can exceed this fraction of the model's scale.
MAX_ROUNDING_ERROR = 0.01
NUM_SAMPLED_ROWS = 1000


def attach_schema[Model: InputSchemaMixin](model: Model, x: object) -> Model:
    """`model` with the column names of its training input `x`, and with the precision it needs."""
    return set_schema(model, get_column_names(x), _requires_float64(model, x))


def update_schema[Model: InputSchemaMixin](
    model: Model, source: InputSchemaMixin, x: object
) -> Model:
    """`model`, which was computed from `source` and the input `x`, with the schema of both."""
    if not is_concrete(model):  # The carry of a caller's loop must keep its structure.
        return copy_schema(model, source)
    x = select_columns(x, source.names)
    requires_float64 = source.requires_float64 or _requires_float64(model, x)
    return set_schema(model, source.names or get_column_names(x), requires_float64)


def set_schema[Model: InputSchemaMixin](
    model: Model, names: ColumnNames | None = None, requires_float64: bool = False
) -> Model:
    """`model` with this schema. With the defaults, models of one shape share compiled programs."""
    fields = {key: value for key, value in vars(model).items() if key not in SCHEMA_DEFAULTS}
    schema = {"names": names, "requires_float64": requires_float64}
    return construct_unchecked(
        type(model), **fields, **{key: value for key, value in schema.items() if value}
    )


def copy_schema[Model: InputSchemaMixin](model: Model, source: InputSchemaMixin) -> Model:
    """`model` with the schema of `source`."""
    return set_schema(model, source.names, source.requires_float64)


def remove_schema[Model: InputSchemaMixin](model: Model) -> Model:
    """`model` as compiled programs take it."""
    return set_schema(model)


def match_input[T](x: T, *models: object, name: str = "x") -> T:
    """`x` with the columns that `models` were fitted to. Values without a schema are skipped."""
    schemas = [model for model in models if isinstance(model, InputSchemaMixin)]
    all_names = list(dict.fromkeys(model.names for model in schemas if model.names))
    if len(all_names) > 1:
        raise ValueError(
            f"The model and its prior are of different columns: {all_names[0]} and {all_names[1]}."
        )
    is_narrowed = get_float_dtype() == np.float32 and not is_frame(x) and not is_concrete(x)
    if is_narrowed and any(model.requires_float64 for model in schemas):
        raise ValueError(
            f"{name} is traced, so JAX has rounded it to float32, which cannot resolve the scale "
            f"of this model. Close over {name} or call the model outside jit, vmap and grad; or "
            "center the data before fitting; or turn on jax_enable_x64."
        )
    return select_columns(x, all_names[0] if all_names else None, name)


def has_unresolved_scale(
    model: InputSchemaMixin, max_magnitude: float | np.ndarray = np.inf
) -> bool:
    """Whether float32 input up to `max_magnitude` is too coarse for `model`. False if traced."""
    if not is_concrete(model):
        return False
    locations, scales = model._get_input_scales()
    errors = np.minimum(np.abs(locations), max_magnitude) * np.finfo(np.float32).eps / 2
    return bool((errors > MAX_ROUNDING_ERROR * scales).any())


def _requires_float64(model: InputSchemaMixin, x: object) -> bool:
    """Whether float32 would change a column of `x` by an amount that matters to `model`."""
    if isinstance(x, jax.Array) or get_float_dtype() != np.float32:
        return False
    if not has_unresolved_scale(model) or not is_concrete(x):
        return False
    rows = x if is_frame(x) or is_series(x) else np.atleast_1d(np.asarray(x))
    stride = max(1, len(rows) // NUM_SAMPLED_ROWS)  # type: ignore[arg-type]
    sample = np.asarray(validate_float_array("x", rows[::stride]))  # type: ignore[index]
    sample = np.nan_to_num(sample.reshape(len(sample), -1), posinf=0, neginf=0)
    with np.errstate(over="ignore"):
        is_rounded = sample != sample.astype(np.float32)
    largest_rounded = np.abs(sample).max(0, where=is_rounded, initial=0)
    return has_unresolved_scale(model, largest_rounded)
