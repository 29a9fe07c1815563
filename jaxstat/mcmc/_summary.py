"""The named variables of a run, as a summary table or as ArviZ data."""

import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np

from jaxstat._core.execution import Executor
from jaxstat._core.numerics.batch_sizes import compute_batch_sizes
from jaxstat._core.numerics.sorting import sort
from jaxstat._core.table import Table, choose_number_formats, list_element_names
from jaxstat._core.tracing import get_array_namespace, get_float_dtype, is_concrete, is_on_host
from jaxstat._core.types import ArrayLike, HostOrDeviceArray
from jaxstat._core.validation.arrays import validate_float_array
from jaxstat.mcmc import _diagnostic_formulas as formulas
from jaxstat.mcmc._diagnostics import center_draws, map_scalars
from jaxstat.mcmc._online_moments import OnlineMoments, compute_online_columns

if TYPE_CHECKING:
    from xarray import DataTree

ESTIMATE_COLUMNS = "mean", "sd", "2.5%", "97.5%"
DIAGNOSTIC_FORMULAS = {
    "mcse_mean": formulas.compute_mcse,
    "ess_bulk": formulas.compute_bulk_ess,
    "ess_tail": formulas.compute_tail_ess,
    "r_hat": formulas.compute_rhat,
}
# How columns change with the units of a variable. The others do not.
LOCATION_COLUMNS, SCALE_COLUMNS = {"mean", "2.5%", "97.5%"}, {"sd", "mcse_mean"}
RHAT_COLUMNS, ESS_COLUMNS = {"r_hat", "nested_r_hat"}, {"ess_bulk", "ess_tail", "ess_mean"}
FORMATS = (
    {"mcse_mean": ".2g"} | dict.fromkeys(RHAT_COLUMNS, ".3f") | dict.fromkeys(ESS_COLUMNS, ".0f")
)
# A group of scalars is held in about two float64 copies.
GROUP_BYTES_PER_DRAW = 16


def summarize_draws(
    variables: Mapping[str, HostOrDeviceArray],
    var_names: str | Sequence[str] | None,
    num_superchains: int | None,
    executor: Executor,
    *,
    online_moments: Mapping[str, OnlineMoments] | None = None,
    fixed_masks: Mapping[str, np.ndarray] | None = None,
) -> Table:
    """Return a table with one row per element of the variables `var_names`.

    A constant has NaN for its R-hat and ESS, unless `fixed_masks` marks it.
    """
    if not is_concrete(variables):
        raise ValueError("summary() reads the draws, so call it outside jit and vmap.")
    names = (
        [var_names]
        if isinstance(var_names, str)
        else list(variables if var_names is None else var_names)
    )
    if not names or any(name not in variables for name in names):
        raise ValueError(f"var_names must be among {list(variables)}, not {var_names!r}.")
    arrays = [validate_float_array(name, variables[name]) for name in names]
    rows = tuple(
        row for name in names for row in list_element_names(name, variables[name].shape[2:])
    )
    groups = [
        _compute_columns(draws, num_superchains, executor.local)
        for draws in _group_scalars(arrays, executor)
    ]
    columns = {
        column: np.concatenate([group[column] for group in groups])[: len(rows)]
        for column in groups[0]
    }
    if online_moments is not None:
        columns = {column: columns[column] for column in ESTIMATE_COLUMNS}
        columns |= compute_online_columns(online_moments, names, num_superchains)
    is_stuck = columns["sd"] == 0
    if fixed_masks is not None:
        is_stuck &= ~np.concatenate([fixed_masks[name].ravel() for name in names])
    for column in columns.keys() & (RHAT_COLUMNS | ESS_COLUMNS):
        columns[column] = np.where(is_stuck, np.nan, columns[column])
    formats: dict[str, str | Sequence[str]] = {
        column: FORMATS.get(column) or choose_number_formats(values, columns["sd"])
        for column, values in columns.items()
    }
    return Table(rows, columns, formats)


def _group_scalars(
    arrays: list[HostOrDeviceArray], executor: Executor
) -> Iterator[HostOrDeviceArray]:
    """Yield all scalars in `(chain, draw, scalar)` groups of equal size. The last is padded."""
    num_scalars = sum(math.prod(array.shape[2:]) for array in arrays)
    max_group_size = executor.get_batch_size(GROUP_BYTES_PER_DRAW * math.prod(arrays[0].shape[:2]))
    num_groups, group_size = compute_batch_sizes(num_scalars, max_group_size)
    if num_groups == 1 and all(map(_is_on_accelerator, arrays)):
        yield jnp.concatenate([array.reshape(*array.shape[:2], -1) for array in arrays], -1)
        return
    # These are views, so only one group at a time is copied.
    scalars = [
        array[:, :, *index]
        for array in map(np.asarray, arrays)
        for index in np.ndindex(array.shape[2:])
    ]
    scalars += scalars[-1:] * (num_groups * group_size - num_scalars)
    for start in range(0, len(scalars), group_size):
        yield np.stack(scalars[start : start + group_size], -1)


def _is_on_accelerator(array: HostOrDeviceArray) -> bool:
    return (
        isinstance(array, jax.Array) and array.dtype == get_float_dtype() and not is_on_host(array)
    )


def _compute_columns(
    draws: HostOrDeviceArray, num_superchains: int | None, executor: Executor
) -> dict[str, np.ndarray]:
    draws, origin = center_draws(draws)
    # Powers of two rescale exactly, and bring float64 draws of any magnitude into float32's range.
    magnitudes = np.asarray(get_array_namespace(draws).abs(draws[:, -1]).max(0))
    scale = np.ldexp(np.ones((), draws.dtype), np.frexp(magnitudes)[1])
    values = map_scalars(_summarize_scalar, draws / scale[None, None], executor, num_superchains)
    names = [
        *ESTIMATE_COLUMNS,
        *(DIAGNOSTIC_FORMULAS if draws.shape[1] >= formulas.MIN_DRAWS else ()),
        *(() if num_superchains is None else ["nested_r_hat"]),
    ]
    columns = dict(zip(names, np.asarray(values, np.float64).T, strict=True))
    for name in columns.keys() & (LOCATION_COLUMNS | SCALE_COLUMNS):
        columns[name] = columns[name] * scale + (origin if name in LOCATION_COLUMNS else 0)
    return columns


def _summarize_scalar(
    draws: HostOrDeviceArray, num_superchains: int | None = None
) -> HostOrDeviceArray:
    """Return one row of the table, in the order of `_compute_columns`."""
    scaled, scale = formulas.rescale_draws(draws)
    sorted_draws = sort(draws)
    values = [draws[0, 0] + scale * scaled.mean(), scale * scaled.std(ddof=min(1, draws.size - 1))]
    values += [formulas.interpolate_quantile(sorted_draws, level) for level in (0.025, 0.975)]
    if draws.shape[1] >= formulas.MIN_DRAWS:
        values += [formula(draws) for formula in DIAGNOSTIC_FORMULAS.values()]
    if num_superchains is not None:
        values.append(formulas.compute_nested_rhat(draws, num_superchains))
    return get_array_namespace(draws).stack(values)


def export_to_arviz(
    groups: Mapping[str, Mapping[str, ArrayLike]],
    dims: Mapping[str, Sequence[str]] | None,
    coords: Mapping[str, ArrayLike] | None,
) -> "DataTree":
    """Return ArviZ's `DataTree` of the non-empty `groups`."""
    import arviz

    arrays = {
        group: {name: np.asarray(value) for name, value in variables.items()}
        for group, variables in groups.items()
        if variables
    }
    with warnings.catch_warnings():
        # ArviZ suspects transposed axes if there are more chains than draws.
        warnings.filterwarnings("ignore", "More chains|Found chain dimension to be longer")
        return arviz.from_dict(arrays, dims=dims, coords=coords)
