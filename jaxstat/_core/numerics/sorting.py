"""Sorts, ranks and quantiles.

On a CPU, XLA sorts one array of integers several times faster than floats, or than an argsort.
"""

from typing import overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxstat._core.numerics.compiler_workarounds import call_without_fusion
from jaxstat._core.tracing import get_device
from jaxstat._core.types import HostOrDeviceArray

# XLA's GPU radix sort uses all multiprocessors for a single array, but only one for each array of a
# batch, and a small batch falls back to a bitonic sort. A batch is therefore sorted sequentially
# if it has at most this many arrays, each with at least this many values.
MAX_SEQUENTIAL_SORTS, MIN_SEQUENTIAL_LENGTH = 48, 2**17


def _flip_negatives(bits: Array) -> Array:
    """Between a float's bits and an integer of the same order; its own inverse."""
    return jnp.where(bits < 0, jnp.iinfo(bits.dtype).min - bits, bits)


def compute_sort_keys(values: Array) -> Array:
    """Return integers with the order of `values`. NaN sorts beyond the infinity of its sign."""
    return _flip_negatives(lax.bitcast_convert_type(values, f"int{8 * values.dtype.itemsize}"))


def _from_keys(keys: Array, dtype: np.dtype) -> Array:
    return lax.bitcast_convert_type(_flip_negatives(keys), dtype)


def _is_on_gpu(values: Array) -> bool:
    """Whether `values`, or the default device if they are traced, are on a GPU."""
    return get_device(values).platform == "gpu"


@jax.custom_batching.custom_vmap
def _radix_sort(*operands: Array) -> list[Array]:
    """Sort `operands` along the last axis by the first of them, which holds signed integers."""
    keys, *payloads = operands
    # XLA's radix sort of pairs takes unsigned keys.
    sign_bit = np.iinfo(keys.dtype).min
    unsigned = lax.bitcast_convert_type(keys ^ sign_bit, f"uint{8 * keys.dtype.itemsize}")
    unsigned, *payloads = lax.sort([unsigned, *payloads], num_keys=1, is_stable=False)
    return [lax.bitcast_convert_type(unsigned, keys.dtype) ^ sign_bit, *payloads]


@_radix_sort.def_vmap
def _radix_sort_rule(
    size: int, is_batched: list[bool], *operands: Array
) -> tuple[list[Array], list[bool]]:
    arrays = [
        operand if has_batch_axis else lax.broadcast(operand, (size,))
        for operand, has_batch_axis in zip(operands, is_batched, strict=True)
    ]
    shape = arrays[0].shape
    if len(shape) > 2 or size > MAX_SEQUENTIAL_SORTS or shape[-1] < MIN_SEQUENTIAL_LENGTH:
        return _radix_sort(*arrays), [True] * len(arrays)
    # Slices of a flat array are contiguous, whatever layout XLA would choose for the batch.
    rows = [
        jnp.split(array, size) for array in lax.optimization_barrier(list(map(jnp.ravel, arrays)))
    ]
    results = [jnp.concatenate(parts) for parts in zip(*map(_radix_sort, *rows), strict=True)]
    return [result.reshape(shape) for result in results], [True] * len(arrays)


@overload
def sort(values: Array) -> Array: ...
@overload
def sort(values: np.ndarray) -> np.ndarray: ...
def sort(values: HostOrDeviceArray) -> HostOrDeviceArray:
    """Return the flattened `values` in increasing order."""
    if isinstance(values, np.ndarray):
        return np.sort(values, None)
    keys = compute_sort_keys(values.ravel())
    keys = _radix_sort(keys)[0] if _is_on_gpu(values) else lax.sort(keys, is_stable=False)
    return _from_keys(keys, values.dtype)


def _rank_by_pair_sort(values: Array) -> tuple[Array, Array]:
    num_values = values.size
    position = lax.iota(np.int32, num_values)
    keys, indices = _radix_sort(compute_sort_keys(values.ravel()), position)
    is_boundary = keys[1:] != keys[:-1]
    # The first and last positions of each value's run of ties.
    first = lax.cummax(jnp.where(jnp.pad(is_boundary, (1, 0)), position, 0))
    last = lax.cummin(
        jnp.where(jnp.pad(is_boundary, (0, 1)), position, num_values - 1), reverse=True
    )
    ranks = (
        jnp.zeros_like(position)
        .at[indices]
        .set(
            first + last + 2,
            unique_indices=True,
            mode="promise_in_bounds",
            wrap_negative_indices=False,
        )
    )
    return _from_keys(keys, values.dtype), ranks.reshape(values.shape)


def compute_doubled_ranks(values: HostOrDeviceArray) -> HostOrDeviceArray:
    """Twice each value's rank among them all, counting from 1, with ties averaged."""
    return sort_and_rank(values)[1]


def sort_and_rank(values: HostOrDeviceArray) -> tuple[HostOrDeviceArray, HostOrDeviceArray]:
    """Return `sort(values)` and `compute_doubled_ranks(values)`, which share their work."""
    if isinstance(values, jax.Array):
        if _is_on_gpu(values):
            return _rank_by_pair_sort(values)
        sorted_array = sort(values)
        keys, queries = compute_sort_keys(sorted_array), compute_sort_keys(values)
        left, right = (jnp.searchsorted(keys, queries, side) for side in ("left", "right"))
        return sorted_array, left + right + 1
    ordered, ranks = sort(values), np.empty(values.size, np.intp)
    edges = np.flatnonzero(np.concatenate([[True], ordered[1:] != ordered[:-1], [True]]))
    ranks[np.argsort(values, None)] = np.repeat(edges[:-1] + edges[1:] + 1, np.diff(edges))
    return ordered, ranks.reshape(values.shape)


def compute_quantiles(values: Array, levels: Array) -> Array:
    """`jnp.quantile` down the first axis at a few levels, by bisection instead of sorting."""
    keys, num_values = compute_sort_keys(lax.stop_gradient(values)), len(values)

    def get_value(key: Array) -> Array:
        """The value with this key, and the derivative of those that have it."""
        is_equal = keys == key[None]
        tangent = jnp.where(is_equal & jnp.isfinite(values), values - lax.stop_gradient(values), 0)
        return _from_keys(key, values.dtype) + tangent.sum(0) / is_equal.sum(0)

    def compute_quantile(level: Array) -> Array:
        position = level.astype(values.dtype) * (num_values - 1)
        rank = jnp.floor(position).astype(np.int32)

        def count_at_most(key: Array) -> Array:
            return (keys <= key[None]).sum(0, dtype=np.int32)

        def bisect(_: Array, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
            low, high = bounds
            midpoint = (low & high) + ((low ^ high) >> 1)
            is_above_rank = count_at_most(midpoint) > rank
            return jnp.where(is_above_rank, low, midpoint + 1), jnp.where(
                is_above_rank, midpoint, high
            )

        max_key = keys.max(0)
        lower_value = lax.fori_loop(0, 8 * keys.dtype.itemsize, bisect, (keys.min(0), max_key))[1]
        next_key = jnp.where(keys > lower_value[None], keys, max_key[None]).min(0)
        upper_value = jnp.where(count_at_most(lower_value) > rank + 1, lower_value, next_key)
        return interpolate_linear(get_value(lower_value), get_value(upper_value), position - rank)

    return jnp.where(jnp.isnan(values).any(0)[None], jnp.nan, lax.map(compute_quantile, levels))


@jax.jit
def compute_prefix_sums(values: Array) -> Array:
    """`cumsum` along a last axis whose length is a multiple of 16, vectorized on a CPU."""

    def add_within_blocks(blocks: Array, offsets: Array) -> Array:
        lanes = lax.broadcasted_iota(np.int32, blocks.shape, blocks.ndim - 1)
        terms = (jnp.where(lanes >= lane, blocks[..., lane, None], 0) for lane in range(16))
        return sum(terms, offsets[..., None])

    blocks = values.reshape(*values.shape[:-1], -1, 16)
    totals = blocks.sum(-1, dtype=values.dtype)
    offsets = jnp.cumsum(totals, -1, values.dtype) - totals
    return call_without_fusion(add_within_blocks, blocks, offsets).reshape(values.shape)


def interpolate_linear(lower_value: Array, upper_value: Array, fraction: Array) -> Array:
    """Interpolate between adjacent order statistics, either of which may be infinite."""
    is_finite = jnp.isfinite(lower_value) & jnp.isfinite(upper_value)
    interpolated = jnp.where(
        is_finite, lower_value + fraction * (upper_value - lower_value), lower_value + upper_value
    )
    return jnp.where(fraction == 0, lower_value, interpolated)
