"""The bootstrap of any statistic."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh
from jaxtyping import PyTree

from jaxstat._core.execution import make_executor
from jaxstat._core.pytree import cast_to_working_precision, replace, tree_index
from jaxstat._core.tracing import get_float_dtype, is_concrete, is_eager
from jaxstat._core.types import DataLike
from jaxstat._core.user_code.callables import call_user_function, make_static_value
from jaxstat._core.validation.arguments import check_type, require_key, validate_integer
from jaxstat.resample._base_scheme import Scheme
from jaxstat.resample._integers import call_on_floats, convert_large_integers
from jaxstat.resample._precision import is_accurate, requires_float64
from jaxstat.resample._quantile import median
from jaxstat.resample._replicates import (
    SimulationTask,
    make_bootstrap_task,
    run_indexed_bootstrap,
    run_parametric_bootstrap,
    run_weighted_bootstrap,
)
from jaxstat.resample._result import BootstrapResult, warn_if_not_finite
from jaxstat.resample._schemes import Bootstrap
from jaxstat.resample._statistic_adapter import (
    DataTree,
    Statistic,
    check_finite_estimate,
    count_rows,
    get_shapes,
    validate_data_tree,
    validate_statistic,
)

# The jackknife has up to one group of rows per 10 resamples, within these bounds. The sampling
# error of the groups moves a 95% interval by less than 0.01 standard errors.
MIN_JACKKNIFE_GROUPS, MAX_JACKKNIFE_GROUPS = 50, 500


@require_key
def bootstrap(
    key: Array,
    statistic: Callable[..., PyTree],
    data: DataLike | tuple[DataLike, ...] | dict[str, DataLike],
    *,
    num_resamples: int = 2000,
    scheme: Scheme | None = None,
    weighted: bool = False,
    mesh: Mesh | None = None,
    memory_budget: float | None = None,
) -> BootstrapResult:
    """Estimate the sampling error of a statistic by resampling the rows.

    Args:
        key: a random key.
        statistic: a JAX function `rows -> value`, or if `weighted`, `(data, weights) -> value`.
            The value is a number, an array or a pytree of them.
        data: an array with the rows on its first axis, or a tuple or dict of paired arrays. A frame
            is passed as one array, or as a dict if `statistic` indexes it by column name.
        num_resamples: the number of replicates.
        scheme: the distribution of the resamples; by default `Bootstrap()`.
        weighted: whether `statistic` receives a resample as row weights.
        mesh: the devices that divide the resamples.
        memory_budget: the bytes of workspace for one batch of resamples.

    Returns:
        The estimate, its replicates, standard error and bias, and a method for intervals.

    Raises:
        ValueError: if JAX cannot trace `statistic`, if `scheme` does not match the data, or if a
            missing value makes the estimate NaN.
    """
    num_resamples, is_weighted = validate_integer("num_resamples", num_resamples, 2), bool(weighted)
    arrays = validate_data_tree(data, statistic, is_weighted)
    scheme = Bootstrap() if scheme is None else scheme
    check_type("scheme", scheme, Scheme)
    num_rows = scheme._validate_num_rows(count_rows(arrays))
    if statistic is median or (statistic is jnp.median and getattr(arrays, "ndim", 0) == 1):
        statistic, is_weighted = median, True  # All resamples then share one sort.
    if not is_weighted and scheme._get_resample_size(num_rows) is None:
        raise ValueError(
            f"{scheme!r} has no row indices of fixed length: pass weighted=True and a statistic of "
            "(data, weights)."
        )
    adapter = validate_statistic(statistic, arrays, is_weighted)
    executor = make_executor(key, arrays, mesh=mesh, memory_budget=memory_budget)
    variance_ratio = scheme._compute_variance_ratio(num_rows)
    max_groups = min(max(num_resamples // 10, MIN_JACKKNIFE_GROUPS), MAX_JACKKNIFE_GROUPS)
    jackknife = scheme._make_jackknife_groups(num_rows, max_groups)
    run_task = run_weighted_bootstrap if is_weighted else run_indexed_bootstrap

    def run(statistic: Statistic, data: DataTree) -> BootstrapResult:
        task = make_bootstrap_task(key, statistic, data, scheme, jackknife, num_resamples)
        return run_task(task, variance_ratio, executor)

    return _run_in_required_precision(run, adapter, key, arrays, keep_large_integers=True)


@require_key
def parametric_bootstrap(
    key: Array,
    statistic: Callable[..., PyTree],
    data: DataLike | tuple[DataLike, ...] | dict[str, DataLike],
    simulate: Callable[[Array, PyTree], PyTree],
    *,
    num_resamples: int = 2000,
    mesh: Mesh | None = None,
    memory_budget: float | None = None,
) -> BootstrapResult:
    """Estimate the sampling error of a statistic on data drawn from a fitted model.

    Args:
        key, statistic, data, num_resamples, mesh, memory_budget: as for `bootstrap`.
        simulate: a JAX function `(key, data) -> new data` that preserves the shapes.

    Returns:
        The result, as for `bootstrap`. There is no jackknife, so BCa corrects only for bias.

    Raises:
        ValueError: if JAX cannot trace a function, or `simulate` changes a shape.
    """
    num_resamples = validate_integer("num_resamples", num_resamples, 2)
    arrays = validate_data_tree(data, statistic, is_weighted=False)
    if not callable(simulate):
        raise ValueError("simulate must be a function of (key, data) that returns new data.")
    adapter = validate_statistic(statistic, arrays, is_weighted=False)
    executor = make_executor(key, arrays, mesh=mesh, memory_budget=memory_budget)

    def run(statistic: Statistic, data: DataTree) -> BootstrapResult:
        shapes = get_shapes(data)
        simulator = call_user_function("simulator", make_static_value, simulate, key, shapes)
        task = SimulationTask(key, data, statistic, simulator)
        return run_parametric_bootstrap(task, num_resamples, executor)

    return _run_in_required_precision(run, adapter, key, arrays, keep_large_integers=False)


def _run_in_required_precision(
    run: Callable[[Statistic, DataTree], BootstrapResult],
    statistic: Statistic,
    key: Array,
    data: DataTree,
    keep_large_integers: bool,
) -> BootstrapResult:
    """Call `run` in the working precision, or in float64 if float32 is inaccurate on `data`."""
    is_float32 = get_float_dtype() == np.float32
    can_promote = is_float32 and is_concrete(key, data)
    is_promoted = can_promote and requires_float64(data)

    def run_float32(data: DataTree) -> BootstrapResult | None:
        current_statistic = statistic.refresh_cache_key(data)
        result = run(current_statistic, data)
        if can_promote and is_concrete(result) and not is_accurate(result, current_statistic, data):
            return None
        return result

    def run_float64(data: DataTree) -> BootstrapResult:
        data, offsets = convert_large_integers(statistic, data)
        current_statistic = statistic.refresh_cache_key(data)
        # JAX runs callbacks on other threads, where it converts their arguments to float32.
        if is_promoted and "pure_callback" in current_statistic.function.primitive_counts:
            raise ValueError(
                "float32 cannot resolve the data that the statistic's callback receives: center "
                "and scale the data, or turn on jax_enable_x64."
            )
        result = run(current_statistic, data)
        return result if offsets is None else _add_offsets(result, offsets)

    try:
        result = None
        if is_float32 and not is_promoted:
            result = call_on_floats(run_float32, data, keep_large_integers=False)
            is_promoted = result is None
        if result is None:
            keep_large_integers = keep_large_integers and is_eager(data)
            with jax.enable_x64():
                result = call_on_floats(run_float64, data, keep_large_integers)
    except (TypeError, AttributeError, IndexError) as error:
        error.add_note("The statistic gets JAX arrays; index a frame's columns as rows['name'].")
        if is_promoted:
            error.add_note("It ran in float64, because float32 cannot resolve the data.")
        raise
    if not is_concrete(result):
        return cast_to_working_precision(result)
    check_finite_estimate(result.estimate, data)
    warn_if_not_finite(result)
    return jax.device_get(result) if is_promoted else result


@jax.jit
def _add_offsets(result: BootstrapResult, offsets: PyTree) -> BootstrapResult:
    return replace(
        result,
        estimate=jax.tree.map(jnp.add, result.estimate, offsets),
        replicates=jax.tree.map(jnp.add, result.replicates, tree_index(offsets, None)),
    )
