"""Elementwise convergence diagnostics of `(chain, draw, ...)` arrays."""

import functools
import math
from collections.abc import Callable
from typing import Literal, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxstat._core.execution import Executor, make_executor, map_items, map_on_host
from jaxstat._core.tracing import get_array_namespace, get_device, get_float_dtype, is_on_host
from jaxstat._core.types import ArrayLike, HostOrDeviceArray
from jaxstat._core.validation.arguments import check_option, validate_integer
from jaxstat._core.validation.arrays import validate_float_array
from jaxstat.mcmc import _diagnostic_formulas as formulas
from jaxstat.mcmc._diagnostic_formulas import MIN_DRAWS

# On a CPU, NumPy is faster than XLA for at most this many scalars, or for more draws than this.
MAX_HOST_SCALARS, MIN_HOST_DRAWS = 256, 4000
# A formula's workspace, in copies of one scalar's draws.
NUM_WORKSPACE_COPIES = 16

type Formula = Callable[..., formulas.Scalar]
"""A function of one scalar's `(chain, draw)` array, and optionally of `num_superchains`."""


class CenteredDraws(NamedTuple):
    draws: HostOrDeviceArray
    origin: np.ndarray | float


def rhat(draws: ArrayLike, *, memory_budget: float | None = None) -> Array:
    """Compute the rank-normalized split R-hat of Vehtari et al. (2021).

    Args:
        draws: `(chain, draw, ...)`.
        memory_budget: the bytes of workspace.

    Returns:
        One value per element, which is NaN if the element is constant or ever non-finite.

    Raises:
        ValueError: if there are fewer than 4 draws per chain.
    """
    draws = validate_draws("draws", draws, MIN_DRAWS)
    return _compute_diagnostic(_with_nan_for_constant(formulas.compute_rhat), draws, memory_budget)


def ess(
    draws: ArrayLike,
    method: Literal["bulk", "tail", "mean"] = "bulk",
    *,
    memory_budget: float | None = None,
) -> Array:
    """Compute the effective sample size.

    Args:
        draws: `(chain, draw, ...)`.
        method: "bulk" for that of the ranks, "tail" for the smaller of those of the 5% and 95%
            quantiles, or "mean".
        memory_budget: the bytes of workspace.

    Returns:
        One value per element, which is NaN if the element is constant or ever non-finite.

    Raises:
        ValueError: if `method` is unknown, or there are fewer than 4 draws per chain.
    """
    methods = {
        "bulk": formulas.compute_bulk_ess,
        "tail": formulas.compute_tail_ess,
        "mean": formulas.compute_mean_ess,
    }
    check_option("method", method, methods)
    draws = validate_draws("draws", draws, MIN_DRAWS)
    return _compute_diagnostic(_with_nan_for_constant(methods[method]), draws, memory_budget)


def mcse(draws: ArrayLike, *, memory_budget: float | None = None) -> Array:
    """Compute the Monte Carlo standard error of the mean.

    Args:
        draws: `(chain, draw, ...)`.
        memory_budget: the bytes of workspace.

    Returns:
        One value per element, which is NaN if the element is ever non-finite.

    Raises:
        ValueError: if there are fewer than 4 draws per chain.
    """
    draws = validate_draws("draws", draws, MIN_DRAWS)
    return _compute_diagnostic(formulas.compute_mcse, draws, memory_budget)


def nested_rhat(
    draws: ArrayLike, num_superchains: int, *, memory_budget: float | None = None
) -> Array:
    """Compute the nested R-hat of Margossian et al. (2024), which needs only one draw per chain.

    Args:
        draws: `(chain, draw, ...)`.
        num_superchains: the number of groups of consecutive chains that share a start.
        memory_budget: the bytes of workspace.

    Returns:
        One value per element, which is NaN if the element is constant or ever non-finite.

    Raises:
        ValueError: if `num_superchains` does not divide the number of chains.
    """
    draws = validate_draws("draws", draws, 1)
    num_superchains = validate_num_superchains(num_superchains, *draws.shape[:2])
    formula = _with_nan_for_constant(formulas.compute_nested_rhat)
    return _compute_diagnostic(formula, draws, memory_budget, num_superchains)


def validate_num_superchains(num_superchains: int, num_chains: int, num_draws: int) -> int:
    """Require superchains of equal size, each with more than one draw in total."""
    num_superchains = validate_integer("num_superchains", num_superchains, 2)
    if num_chains % num_superchains:
        raise ValueError(
            f"num_superchains={num_superchains} must divide the {num_chains} chains evenly."
        )
    if num_chains * num_draws == num_superchains:
        raise ValueError("With one draw per chain, num_superchains must be below num_chains.")
    return num_superchains


def validate_draws(name: str, draws: ArrayLike, min_draws: int) -> HostOrDeviceArray:
    """Return `draws` as a `(chain, draw, ...)` float array."""
    array = validate_float_array(name, draws)
    if array.ndim < 2 or len(array) == 0 or array.shape[1] < min_draws:
        raise ValueError(
            f"{name} must be (chain, draw, ...) with at least {min_draws} draws per chain, but has "
            f"shape {array.shape}."
        )
    return array


def center_draws(draws: HostOrDeviceArray) -> CenteredDraws:
    """Subtract the median from float64 host draws, so that float32 retains their variation."""
    if isinstance(draws, jax.Array) or draws.itemsize <= get_float_dtype().itemsize:
        return CenteredDraws(draws, 0.0)
    origin = np.nan_to_num(np.median(draws[:, -1], axis=0), posinf=0, neginf=0)
    return CenteredDraws(draws - origin, origin)


def put_on_device_of[Tree](values: Tree, draws: HostOrDeviceArray) -> Tree:
    """Move host `values` to the device to which `draws` is committed, or to the default one."""
    is_committed = isinstance(draws, jax.Array) and draws.committed and len(draws.devices()) == 1
    return jax.device_put(values, get_device(draws) if is_committed else None)


def map_scalars(
    formula: Formula,
    draws: HostOrDeviceArray,
    executor: Executor,
    num_superchains: int | None = None,
) -> HostOrDeviceArray:
    """Apply `formula` to each scalar of `draws`. The result is NaN if one is ever non-finite."""
    total_draws, element_shape = math.prod(draws.shape[:2]), draws.shape[2:]
    num_scalars, dtype = math.prod(element_shape), get_float_dtype()
    is_host_faster = num_scalars <= MAX_HOST_SCALARS or total_draws > MIN_HOST_DRAWS
    if not (is_on_host(draws) and num_scalars and is_host_faster):
        return _map_scalars_on_device(formula, draws, executor, num_superchains)
    # NumPy sorts many times faster than XLA does on a CPU, and compiles nothing.
    scalars = np.moveaxis(np.asarray(draws), (0, 1), (-2, -1))

    @np.errstate(all="ignore")
    def apply_to_scalar(index: tuple[int, ...]) -> HostOrDeviceArray:
        scalar_draws = scalars[index].astype(dtype).astype(np.float64)
        return _apply_formula(formula, num_superchains, scalar_draws)

    item_bytes = NUM_WORKSPACE_COPIES * total_draws * np.dtype(np.float64).itemsize
    indices = list(np.ndindex(element_shape))
    values = np.stack(map_on_host(apply_to_scalar, indices, executor, item_bytes))
    formulas.get_normal_score_table.cache_clear()
    with np.errstate(over="ignore"):
        return values.astype(dtype).reshape(element_shape + values.shape[1:])


@functools.partial(jax.jit, static_argnames=("formula", "executor", "num_superchains"))
def _map_scalars_on_device(
    formula: Formula, draws: Array, executor: Executor, num_superchains: int | None
) -> Array:
    scalars = jnp.moveaxis(draws.reshape(*draws.shape[:2], -1).astype(get_float_dtype()), -1, 0)
    # Keeps each scalar's draws contiguous. XLA would otherwise transpose them around every sort.
    scalars = jax.lax.optimization_barrier(scalars.ravel()).reshape(scalars.shape)
    item_bytes = NUM_WORKSPACE_COPIES * math.prod(draws.shape[:2]) * scalars.dtype.itemsize
    apply_to_scalar = functools.partial(_apply_formula, formula, num_superchains)
    values = map_items(apply_to_scalar, scalars, executor, item_bytes=item_bytes)
    return cast(Array, values.reshape(draws.shape[2:] + values.shape[1:]))


def _apply_formula(
    formula: Formula, num_superchains: int | None, draws: HostOrDeviceArray
) -> HostOrDeviceArray:
    xp = get_array_namespace(draws)
    value = formula(draws) if num_superchains is None else formula(draws, num_superchains)
    return xp.where(xp.isfinite(draws).all(), value, np.nan)


@functools.cache
def _with_nan_for_constant(formula: Formula) -> Formula:
    """Return `formula` with NaN for a constant, whose mixing is undefined."""

    def apply(draws: HostOrDeviceArray, *arguments: int) -> HostOrDeviceArray:
        is_varying = (draws != draws[0, 0]).any()
        return get_array_namespace(draws).where(is_varying, formula(draws, *arguments), np.nan)

    return apply


def _compute_diagnostic(
    formula: Formula,
    draws: HostOrDeviceArray,
    memory_budget: float | None,
    num_superchains: int | None = None,
) -> Array:
    executor = make_executor(draws, memory_budget=memory_budget)
    values = map_scalars(formula, center_draws(draws).draws, executor, num_superchains)
    return values if isinstance(values, jax.Array) else cast(Array, put_on_device_of(values, draws))
