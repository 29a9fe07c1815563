"""The replicates of a statistic on resamples, on jackknife samples and on simulated data."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial
from jaxtyping import PyTree

from jaxstat._core.execution import Executor, map_items
from jaxstat._core.numerics.compiler_workarounds import reduce_all_over_vmap
from jaxstat._core.numerics.indexing import take_unchecked
from jaxstat._core.numerics.variates import to_threefry_key
from jaxstat._core.pytree import cast_to_working_precision, pytree, replace, static, tree_index
from jaxstat._core.tracing import get_float_dtype
from jaxstat._core.user_code.callables import StaticValue, call_user_function
from jaxstat.resample._base_scheme import JackknifeGroups, Scheme
from jaxstat.resample._estimators import compute_acceleration
from jaxstat.resample._result import BootstrapResult, summarize_replicates
from jaxstat.resample._statistic_adapter import (
    UNSUPPORTED_INPUT_ERRORS,
    DataTree,
    Statistic,
    compute_estimate,
)

_map_replicates = functools.partial(map_items, distribute=True, description="replicates")


@pytree
class BootstrapTask:
    """A statistic, its data, and the resamples and jackknife groups to evaluate it on."""

    key: Array
    data: DataTree
    scheme: Scheme
    jackknife: JackknifeGroups
    group_indices: Array
    """Each row's jackknife group."""
    statistic: Statistic = static()
    num_resamples: int = static()

    @property
    def num_rows(self) -> int:
        return len(self.group_indices)

    def evaluate_weighted(self, index: Array) -> PyTree:
        """Indices enumerate the resamples, then the jackknife samples, then the original data."""
        group = index - self.num_resamples
        jackknife_weights = (self.group_indices != group).astype(get_float_dtype())

        def sample_weights() -> Array:
            key = jax.random.fold_in(self.key, index)
            weights = self.scheme._sample_weights(key, self.num_rows, None)
            return jnp.where(index < self.num_resamples, weights, jackknife_weights)

        is_jackknife = reduce_all_over_vmap(index >= self.num_resamples)
        weights = lax.cond(is_jackknife, lambda: jackknife_weights, sample_weights)
        return compute_estimate(self.statistic, self.data, weights)

    def evaluate_resample(self, index: Array) -> PyTree:
        key = jax.random.fold_in(self.key, index)
        return self._evaluate_rows(self.scheme._sample_indices(key, self.num_rows))

    def evaluate_without_group(self, group: Array) -> PyTree:
        """Unless rows are replaced, `data` must be sorted by `jackknife.order`."""
        jackknife = self.jackknife
        if jackknife.replacement_indices is not None:
            indices, is_deleted = jnp.arange(self.num_rows), self.group_indices == group
            indices = jnp.where(is_deleted, jackknife.replacement_indices, indices)
        else:
            indices = jnp.arange(self.num_rows - jackknife.max_group_size)
            indices += jackknife.max_group_size * (indices >= jnp.asarray(jackknife.bounds)[group])
        return self._evaluate_rows(indices)

    def _evaluate_rows(self, indices: Array) -> PyTree:
        rows = jax.tree.map(lambda leaf: take_unchecked(leaf, indices), self.data)
        return compute_estimate(self.statistic, rows)

    def resize_statistic(self, num_rows: int | None) -> "BootstrapTask":
        """Key the statistic on what it computes from `num_rows` rows."""
        if num_rows == self.num_rows:
            return self
        return replace(self, statistic=self.statistic.refresh_cache_key(self.data, num_rows))


def make_bootstrap_task(
    key: Array,
    statistic: Statistic,
    data: DataTree,
    scheme: Scheme,
    jackknife: JackknifeGroups,
    num_resamples: int,
) -> BootstrapTask:
    """Transfer the arrays to the device, by a program that all statistics share."""
    arrays = _transfer_arrays(key, data, scheme, jackknife)
    return BootstrapTask(**arrays, statistic=statistic, num_resamples=num_resamples)


@jax.jit
def _transfer_arrays(
    key: Array, data: DataTree, scheme: Scheme, jackknife: JackknifeGroups
) -> dict[str, PyTree]:
    fields = {"data": cast_to_working_precision(data), "scheme": scheme, "jackknife": jackknife}
    fields = jax.tree.map(jnp.asarray, fields)
    return fields | {
        "key": to_threefry_key(key),
        "group_indices": jackknife.compute_group_indices(),
    }


def run_weighted_bootstrap(
    task: BootstrapTask, variance_ratio: float, executor: Executor
) -> BootstrapResult:
    """Pass resamples as weights. One program then also computes the jackknife and the estimate."""
    num_items = task.num_resamples + task.jackknife.num_groups + 1
    values = _map_replicates(Partial(BootstrapTask.evaluate_weighted, task), num_items, executor)
    return _summarize_weighted(values, task.jackknife.strata, variance_ratio, task.num_resamples)


def run_indexed_bootstrap(
    task: BootstrapTask, variance_ratio: float, executor: Executor
) -> BootstrapResult:
    """Pass resamples as arrays of rows."""
    estimate = compute_estimate(task.statistic, task.data)
    resized_task = task.resize_statistic(task.scheme._get_resample_size(task.num_rows))
    evaluate = Partial(BootstrapTask.evaluate_resample, resized_task)
    replicates = _map_replicates(evaluate, task.num_resamples, executor)
    if not _is_batch_of(replicates, estimate):
        raise ValueError("The shape of the statistic must not depend on the number of rows.")
    return _summarize(
        estimate,
        replicates,
        _run_indexed_jackknife(task, estimate, executor),
        task.jackknife.strata,
        variance_ratio,
        replaces_rows=task.jackknife.replacement_indices is not None,
    )


def _run_indexed_jackknife(task: BootstrapTask, estimate: PyTree, executor: Executor) -> PyTree:
    """A statistic that requires exactly N rows gets constant values, and so zero acceleration."""
    jackknife, num_rows = task.jackknife, task.num_rows
    if jackknife.replacement_indices is None:
        task = replace(task, data=_take_rows(task.data, jackknife.order))
        num_rows -= jackknife.max_group_size
    with contextlib.suppress(*UNSUPPORTED_INPUT_ERRORS):
        evaluate = Partial(BootstrapTask.evaluate_without_group, task.resize_statistic(num_rows))
        values = _map_replicates(evaluate, jackknife.num_groups, executor)
        if _is_batch_of(values, estimate):
            return values
    return tree_index(tree_index(estimate, None), np.zeros(jackknife.num_groups, int))


_take_rows = jax.jit(tree_index)


def _is_batch_of(batch: PyTree, item: PyTree) -> bool:
    return jax.tree.map(lambda leaf: leaf.shape[1:], batch) == jax.tree.map(jnp.shape, item)


@functools.partial(jax.jit, static_argnames="num_resamples")
def _summarize_weighted(
    values: PyTree, strata: Array | None, variance_ratio: float, num_resamples: int
) -> BootstrapResult:
    estimate, replicates = tree_index(values, -1), tree_index(values, slice(num_resamples))
    jackknife_estimates = tree_index(values, slice(num_resamples, -1))
    return _summarize(estimate, replicates, jackknife_estimates, strata, variance_ratio, False)


@functools.partial(jax.jit, static_argnames="replaces_rows")
def _summarize(
    estimate: PyTree,
    replicates: PyTree,
    jackknife_estimates: PyTree,
    strata: Array | None,
    variance_ratio: float,
    replaces_rows: bool,
) -> BootstrapResult:
    acceleration = jax.tree.map(
        functools.partial(compute_acceleration, strata=strata, replaces_rows=replaces_rows),
        estimate,
        lax.stop_gradient(jackknife_estimates),
    )
    ratio = jnp.asarray(variance_ratio, get_float_dtype())
    return summarize_replicates(estimate, replicates, acceleration, ratio)


@pytree
class SimulationTask:
    """The statistic of one simulated data set."""

    key: Array
    data: DataTree
    statistic: Statistic = static()
    simulate: StaticValue = static()

    def __call__(self, index: Array) -> PyTree:
        data = jax.tree.map(jnp.asarray, cast_to_working_precision(self.data))
        key = jax.random.fold_in(to_threefry_key(self.key), index)
        simulated_data = call_user_function("simulator", self.simulate, key, data)
        expected, actual = jax.tree.map(jnp.shape, data), jax.tree.map(jnp.shape, simulated_data)
        if actual != expected:
            raise ValueError(f"simulate must return data of shape {expected}; got {actual}.")
        return compute_estimate(self.statistic, simulated_data)


def run_parametric_bootstrap(
    task: SimulationTask, num_resamples: int, executor: Executor
) -> BootstrapResult:
    """Evaluate the statistic on the original data and on `num_resamples` simulated data sets."""
    estimate = compute_estimate(task.statistic, task.data)
    return _summarize_without_jackknife(estimate, _map_replicates(task, num_resamples, executor))


@jax.jit
def _summarize_without_jackknife(estimate: PyTree, replicates: PyTree) -> BootstrapResult:
    acceleration = jax.tree.map(jnp.zeros_like, estimate)
    return summarize_replicates(estimate, replicates, acceleration, jnp.ones((), get_float_dtype()))
