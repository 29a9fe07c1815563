"""The base class of resampling schemes."""

import functools
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxstat._core.execution.memory import check_device_memory
from jaxstat._core.numerics.variates import to_threefry_key
from jaxstat._core.pytree import pytree, static
from jaxstat._core.tracing import get_float_dtype, is_concrete
from jaxstat._core.types import ArrayLike, HostOrDeviceArray
from jaxstat._core.validation.arguments import require_key, validate_integer
from jaxstat._core.validation.arrays import (
    check_values,
    fill_unused_rows,
    validate_float_array,
    validate_sample_weight,
)

# Indices of rows, and of copies of rows, are 32-bit integers.
MAX_ROWS = 2**31 - 2**16


@pytree
class JackknifeGroups:
    """The row groups that a jackknife deletes: group `g` is `order[bounds[g]:bounds[g + 1]]`."""

    order: HostOrDeviceArray
    bounds: HostOrDeviceArray
    strata: HostOrDeviceArray | None
    """Each group's stratum, if its influence is measured from the mean of that stratum."""
    max_group_size: int = static()
    """The number of rows that every deletion by index removes, so that all have one shape."""
    replacement_indices: HostOrDeviceArray | None = None
    """For each row, the row that replaces it when deleted, if rows must keep their positions."""

    @classmethod
    def from_consecutive_rows(cls, order: HostOrDeviceArray, group_size: int) -> Self:
        """Split `order` into consecutive groups of `group_size` rows."""
        bounds = np.append(np.arange(0, len(order), group_size), len(order))
        return cls(order, bounds, None, group_size)

    @property
    def num_groups(self) -> int:
        return len(self.bounds) - 1

    def compute_group_indices(self) -> Array:
        """Return each row's group."""
        sorted_groups = jnp.cumsum(jnp.zeros(len(self.order), int).at[self.bounds[1:-1]].set(1))
        return jnp.zeros_like(sorted_groups).at[self.order].set(sorted_groups)


class Scheme:
    """A distribution of resamples. Schemes are pytrees whose methods work under `jit` and `vmap`.

    A subclass implements `_sample_indices`, and `_sample_counts` for rows that have copies.
    """

    _samples_copies: ClassVar[bool] = False
    """Whether the copies of a row are drawn separately, rather than as one unit."""
    _has_independent_units: ClassVar[bool] = True
    """Whether the resampled units are independent, which `_standardize_counts` assumes."""
    _has_small_counts: ClassVar[bool] = False
    """Whether, without copies, the counts are integers of mean at most 1, and so fit in a byte."""

    @require_key
    def weights(
        self,
        key: Array,
        num_rows: int,
        *,
        eligible: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
    ) -> Array:
        """Draw one resample as row weights.

        Args:
            key: a random key.
            num_rows: the number of rows in the data.
            eligible: a mask of the rows that may be drawn; the others are treated as absent.
            sample_weight: the number of copies of each row in the data that is resampled.

        Returns:
            The weight of each row in the resample, `(num_rows,)`.

        Raises:
            ValueError: if `num_rows` does not match the scheme, or no row is eligible.
        """
        num_rows = self._validate_num_rows(num_rows)
        weights = validate_sample_weight(sample_weight, num_rows)
        if eligible is not None:
            mask = validate_float_array("eligible", eligible)
            if mask.shape != (num_rows,):
                raise ValueError(f"eligible has shape {mask.shape}, but num_rows is {num_rows}.")
            check_values("eligible", mask, lambda m: (m == 0) | (m == 1), "True or False")
            weights = mask if weights is None else fill_unused_rows(weights, mask, 0)
            if is_concrete(weights) and not np.asarray(weights).any():
                raise ValueError("eligible leaves no row to draw.")
        self._check_total_copies(weights)
        return _sample_weights(self, key, num_rows, weights)

    @require_key
    def indices(self, key: Array, num_rows: int) -> Array:
        """Draw the resample that `weights` draws for `key`, as row indices.

        Raises:
            ValueError: if the scheme's weights are fractional, or their total is random.
        """
        num_rows = self._validate_num_rows(num_rows)
        if self._get_resample_size(num_rows) is None:
            raise ValueError(f"{self!r} has no row indices of fixed length: call weights().")
        return _sample_indices(self, key, num_rows)

    def out_of_bag(self, weights: ArrayLike) -> Array:
        """Return a mask of the rows that are neither in a resample nor related to a row in it.

        Args:
            weights: the resample, `(num_rows,)`.
        """
        weights = validate_float_array("weights", weights)
        if weights.ndim != 1:
            raise ValueError(f"weights must have shape (rows,); got {weights.shape}.")
        self._validate_num_rows(len(weights))
        return _mark_out_of_bag(self, weights > 0)

    def _validate_num_rows(self, num_rows: int) -> int:
        num_rows = validate_integer("num_rows", num_rows)
        self._check_num_rows(num_rows)
        length = max(num_rows, self._get_resample_size(num_rows) or 0)
        if length > MAX_ROWS:
            raise ValueError(f"A resample must have at most {MAX_ROWS:,} rows; got {length:,}.")
        check_device_memory(16 * length, f"A resample of {length:,} rows", "Draw fewer rows.")
        return num_rows

    def _check_total_copies(self, weights: HostOrDeviceArray | None) -> None:
        if self._samples_copies and weights is not None and is_concrete(weights):
            total_weight = np.asarray(weights).sum(dtype=np.float64)
            if total_weight + len(weights) > MAX_ROWS:
                raise ValueError(
                    f"sample_weight sums to {total_weight:.3g}, and a resample draws one row per "
                    "unit of weight. If the weights are not counts, divide them by their mean."
                )

    def _check_num_rows(self, num_rows: int) -> None:
        """Raise `ValueError` if the scheme does not apply to `num_rows` rows."""

    def _get_resample_size(self, num_rows: int) -> int | None:
        """Return the length of `_sample_indices`, or None if the scheme has only weights."""
        return num_rows

    def _sample_indices(self, key: Array, num_rows: int) -> Array:
        raise NotImplementedError

    def _sample_counts(self, key: Array, num_rows: int, copies: Array | None) -> Array:
        """Return how often each row is drawn. A row with zero `copies` is never drawn."""
        raise NotImplementedError

    def _sample_weights(self, key: Array, num_rows: int, weights: Array | None) -> Array:
        if weights is None:
            return self._sample_counts(key, num_rows, None)
        weights = weights.astype(get_float_dtype())
        copies = self._count_copies(weights)
        return self._sample_counts(key, num_rows, copies) * (weights / jnp.maximum(copies, 1))

    def _count_copies(self, weights: Array) -> Array:
        """Return the number of units that each row's weight is divided into."""
        is_positive = (weights > 0).astype(np.int32)
        rounded = jnp.round(weights).astype(np.int32)
        return jnp.maximum(is_positive, rounded) if self._samples_copies else is_positive

    def _standardize_counts(self, counts: Array, copies: Array) -> Array:
        """Center `counts`, and scale them so that each independent unit has variance 1."""
        return (counts - copies) / jnp.sqrt(jnp.maximum(copies, 1))

    def _mark_in_bag(self, is_drawn: Array) -> Array:
        """Return a mask of the rows that are drawn or related to a drawn row."""
        return is_drawn

    def _make_jackknife_groups(self, num_rows: int, max_groups: int) -> JackknifeGroups:
        """Return at most `max_groups` mutually independent groups of rows."""
        group_size = -(-num_rows // max_groups)
        order = np.arange(num_rows)
        if group_size > 1:  # Consecutive groups of sorted data would not be exchangeable.
            order = np.random.default_rng(0).permutation(num_rows)
        return JackknifeGroups.from_consecutive_rows(order, group_size)

    def _compute_variance_ratio(self, num_rows: int) -> float:
        """Return the variance of an estimate divided by the variance of its replicates."""
        return 1.0


def check_length(name: str, length: int, num_rows: int) -> None:
    """Raise `ValueError` unless the argument `name` has one entry per row."""
    if length != num_rows:
        raise ValueError(f"{name} has {length} entries, but the data has {num_rows} rows.")


@functools.partial(jax.jit, static_argnames="num_rows")
def _sample_weights(scheme: Scheme, key: Array, num_rows: int, weights: Array | None) -> Array:
    return scheme._sample_weights(to_threefry_key(key), num_rows, weights)


@functools.partial(jax.jit, static_argnames="num_rows")
def _sample_indices(scheme: Scheme, key: Array, num_rows: int) -> Array:
    return scheme._sample_indices(to_threefry_key(key), num_rows)


@jax.jit
def _mark_out_of_bag(scheme: Scheme, is_drawn: Array) -> Array:
    return ~scheme._mark_in_bag(is_drawn)
