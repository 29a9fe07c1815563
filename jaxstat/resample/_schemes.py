"""Schemes that draw rows, groups or blocks."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxstat._core.numerics import variates
from jaxstat._core.numerics.batch_sizes import round_up_to_simd_width
from jaxstat._core.numerics.compiler_workarounds import call_without_fusion
from jaxstat._core.numerics.indexing import take_unchecked
from jaxstat._core.numerics.sorting import compute_prefix_sums
from jaxstat._core.pytree import pytree, static
from jaxstat._core.tracing import get_float_dtype
from jaxstat._core.types import DataLike, HostOrDeviceArray
from jaxstat._core.validation.arguments import validate_integer
from jaxstat._core.validation.arrays import validate_scalar
from jaxstat._core.validation.labels import encode_labels
from jaxstat.resample._base_scheme import JackknifeGroups, Scheme, check_length
from jaxstat.resample._counting import (
    count_occurrences,
    find_eligible_rows,
    sample_with_replacement,
    sample_without_replacement,
)


@pytree
class Bootstrap(Scheme):
    """The ordinary bootstrap: N draws with replacement from N rows."""

    _samples_copies = True
    _has_small_counts = True

    def _sample_indices(self, key: Array, num_rows: int) -> Array:
        return variates.sample_integers(key, num_rows, num_rows)

    def _sample_counts(self, key: Array, num_rows: int, copies: Array | None) -> Array:
        if copies is None:
            return count_occurrences(self._sample_indices(key, num_rows), num_rows)
        return sample_with_replacement(key, copies)


@pytree
class Bayesian(Scheme):
    """Rubin's Bayesian bootstrap: Dirichlet weights that sum to the number of rows."""

    _samples_copies = True

    def _get_resample_size(self, num_rows: int) -> None:
        return None

    def _sample_counts(self, key: Array, num_rows: int, copies: Array | None) -> Array:
        dtype = get_float_dtype()
        if copies is None:
            exponentials = -jnp.log(variates.sample_uniform(key, num_rows, dtype) + 2.0**-24)
            return exponentials / exponentials.mean()
        gammas = variates.gamma(key, jnp.maximum(copies, 1).astype(dtype))[0]
        gammas = jnp.where(copies > 0, gammas, 0)
        return jnp.where(copies > 0, gammas * (copies.sum() / gammas.sum()), 0)


@pytree
class Subsample(Scheme):
    """A sample without replacement, which keeps the order of the rows.

    Args:
        fraction: the fraction of the rows to draw, in (0, 1].
    """

    fraction: float = static()
    _samples_copies = True
    _has_small_counts = True

    def __init__(self, fraction: float = 0.5) -> None:
        validated = validate_scalar("fraction", fraction, lambda f: (f > 0) & (f <= 1), "in (0, 1]")
        vars(self).update(fraction=float(validated))

    def _get_resample_size(self, num_rows: int) -> int:
        return max(round(self.fraction * num_rows), 1)

    def _sample_indices(self, key: Array, num_rows: int) -> Array:
        is_drawn = self._sample_counts(key, num_rows, None).astype(np.int32)
        num_draws, padded_length = (
            self._get_resample_size(num_rows),
            round_up_to_simd_width(num_rows),
        )
        ranks = compute_prefix_sums(jnp.pad(is_drawn, (0, padded_length - num_rows)))[:num_rows]
        # Every row scatters to the position of the next drawn row, which has the maximum index.
        indices = jnp.zeros(num_draws + 1, int).at[ranks - is_drawn]
        return indices.max(jnp.arange(num_rows), mode="promise_in_bounds")[:num_draws]

    def _sample_counts(self, key: Array, num_rows: int, copies: Array | None) -> Array:
        if copies is None:
            return self._sample_mask(key, num_rows).astype(get_float_dtype())
        num_copies = copies.sum()
        num_draws = jnp.round(self.fraction * num_copies).astype(num_copies.dtype)
        counts = sample_without_replacement(
            key, copies, jnp.clip(num_draws, 1, num_copies), variates.sample_binomial_half, jnp.sum
        )
        return counts.astype(get_float_dtype())

    def _sample_mask(self, key: Array, num_rows: int) -> Array:
        """Each row is one bit, so that a random word makes 32 Bernoulli draws."""
        num_words = -(-num_rows // 32)
        num_bits = (num_rows + num_words - 1 - jnp.arange(num_words)) // num_words
        words = sample_without_replacement(
            key,
            ~np.uint32(0) >> (32 - num_bits).astype(np.uint32),
            jnp.asarray(self._get_resample_size(num_rows)),
            lambda key, words: words & variates.sample_uint32(key, num_words),
            lambda words: lax.population_count(words).astype(int).sum(),
        )
        shifts = np.arange(32, dtype=np.uint32)[:, None]
        bits = call_without_fusion(lambda: (words[None] >> shifts & 1).astype(np.int32))
        return bits.ravel()[:num_rows]

    def _standardize_counts(self, counts: Array, copies: Array) -> Array:
        fraction = counts.sum() / copies.sum()
        residuals = counts - fraction * copies
        return residuals / jnp.sqrt(jnp.maximum(copies, 1) * fraction * (1 - fraction))

    def _compute_variance_ratio(self, num_rows: int) -> float:
        if (num_draws := self._get_resample_size(num_rows)) == num_rows:
            raise ValueError(f"{self!r} draws all {num_rows} rows every time: lower fraction.")
        return num_draws / (num_rows - num_draws)


@pytree
class _LabeledScheme(Scheme):
    """A scheme for rows that have labels: label `k` has the rows `order[bounds[k]:bounds[k+1]]`."""

    codes: HostOrDeviceArray
    """The index of each row's label."""
    order: HostOrDeviceArray
    bounds: HostOrDeviceArray
    _has_small_counts = True

    def _initialize_fields(self, codes: np.ndarray, order_within_labels: np.ndarray) -> None:
        order = order_within_labels[np.argsort(codes[order_within_labels], kind="stable")]
        vars(self).update(
            codes=codes.astype(np.int32),
            order=order.astype(np.int32),
            bounds=_compute_bounds(codes).astype(np.int32),
        )

    @property
    def _num_labels(self) -> int:
        return len(self.bounds) - 1

    def __repr__(self) -> str:
        return f"{type(self).__name__}({len(self.codes)} rows, {self._num_labels} labels)"


def _compute_bounds(codes: np.ndarray) -> np.ndarray:
    return np.append(0, np.cumsum(np.bincount(codes)))


@pytree
class Stratified(_LabeledScheme):
    """The ordinary bootstrap within strata: every row is replaced by a row with the same label.

    Args:
        labels: the stratum of each row.
    """

    _samples_copies = True

    def __init__(self, labels: DataLike) -> None:
        _, codes = encode_labels("labels", labels)
        self._initialize_fields(codes, np.random.default_rng(0).permutation(len(codes)))

    def _check_num_rows(self, num_rows: int) -> None:
        check_length("labels", len(self.codes), num_rows)

    def _sample_indices(self, key: Array, num_rows: int) -> Array:
        bounds = jnp.asarray(self.bounds)
        starts, stratum_sizes = bounds[self.codes], jnp.diff(bounds)[self.codes]
        positions = starts + variates.sample_integers(key, num_rows, stratum_sizes)
        return take_unchecked(jnp.asarray(self.order), positions)

    def _sample_counts(self, key: Array, num_rows: int, copies: Array | None) -> Array:
        if copies is None:
            return count_occurrences(self._sample_indices(key, num_rows), num_rows)
        counts = sample_with_replacement(key, copies[self.order], jnp.asarray(self.bounds))
        return jnp.zeros_like(counts).at[self.order].set(counts)

    def _make_jackknife_groups(self, num_rows: int, max_groups: int) -> JackknifeGroups:
        replacements = self.order[self.bounds[self.codes]]
        if num_rows <= max_groups:
            order, bounds = np.arange(num_rows), np.arange(num_rows + 1)
            return JackknifeGroups(order, bounds, self.codes, 1, replacements)
        # Round-robin assignment gives every group nearly the same fraction of each stratum.
        groups = np.arange(num_rows) % max_groups
        group_order = self.order[np.argsort(groups, kind="stable")]
        return JackknifeGroups(group_order, _compute_bounds(groups), None, 1, replacements)


@pytree
class Grouped(_LabeledScheme):
    """The cluster bootstrap: complete groups, drawn with replacement.

    Args:
        groups: the group of each row. If all groups have one size, the scheme also has indices.
    """

    group_size: int | None = static()

    def __init__(self, groups: DataLike) -> None:
        labels, codes = encode_labels("groups", groups)
        # With random codes, consecutive groups are a random set, as the jackknife requires.
        codes = np.random.default_rng(0).permutation(len(labels))[codes]
        self._initialize_fields(codes, np.arange(len(codes)))
        group_sizes = np.diff(self.bounds)
        vars(self).update(group_size=int(group_sizes[0]) if np.ptp(group_sizes) == 0 else None)

    def _check_num_rows(self, num_rows: int) -> None:
        check_length("groups", len(self.codes), num_rows)

    def _get_resample_size(self, num_rows: int) -> int | None:
        return None if self.group_size is None else num_rows

    def _sample_indices(self, key: Array, num_rows: int) -> Array:
        group_rows = jnp.reshape(self.order, (self._num_labels, -1))
        groups = Bootstrap()._sample_indices(key, self._num_labels)
        return take_unchecked(group_rows, groups).ravel()

    def _compute_group_maxima(self, values: Array) -> Array:
        return jnp.zeros(self._num_labels, values.dtype).at[self.codes].max(values)

    def _sample_counts(self, key: Array, num_rows: int, copies: Array | None) -> Array:
        group_copies = None if copies is None else self._compute_group_maxima(copies)
        group_counts = Bootstrap()._sample_counts(key, self._num_labels, group_copies)
        return take_unchecked(group_counts, jnp.asarray(self.codes))

    def _standardize_counts(self, counts: Array, copies: Array) -> Array:
        sizes = jnp.zeros(self._num_labels, copies.dtype).at[self.codes].add(copies)[self.codes]
        return copies * (counts - 1) / jnp.sqrt(jnp.maximum(sizes, 1))

    def _mark_in_bag(self, is_drawn: Array) -> Array:
        return self._compute_group_maxima(is_drawn)[self.codes]

    def _make_jackknife_groups(self, num_rows: int, max_groups: int) -> JackknifeGroups:
        labels_per_group = -(-self._num_labels // max_groups)
        labels = JackknifeGroups.from_consecutive_rows(
            np.arange(self._num_labels), labels_per_group
        )
        max_group_size = labels_per_group * (self.group_size or 0)
        return JackknifeGroups(self.order, self.bounds[labels.bounds], None, max_group_size)

    def _compute_variance_ratio(self, num_rows: int) -> float:
        if self._num_labels == 1:
            raise ValueError("groups has one group, so every resample would equal the data.")
        return 1.0


@pytree
class Block(Scheme):
    """The circular block bootstrap, in which the first row follows the last.

    Args:
        length: the number of consecutive rows per block. Rows fewer than `length` apart count as
            related.
    """

    length: int = static()
    _has_independent_units = False
    _has_small_counts = True

    def __init__(self, length: int) -> None:
        vars(self).update(length=validate_integer("length", length))

    def _check_num_rows(self, num_rows: int) -> None:
        if self.length >= max(num_rows, 2):
            raise ValueError(
                f"length is {self.length}, but must be less than the data's {num_rows} rows, or "
                "every resample equals the data."
            )

    def _sample_positions(self, key: Array, num_draws: int, period: Array | int) -> Array:
        starts = variates.sample_integers(key, -(-num_draws // self.length), period)
        return ((starts[:, None] + jnp.arange(self.length)[None]) % period).ravel()[:num_draws]

    def _sample_indices(self, key: Array, num_rows: int) -> Array:
        return self._sample_positions(key, num_rows, num_rows)

    def _sample_counts(self, key: Array, num_rows: int, copies: Array | None) -> Array:
        if copies is None:
            return count_occurrences(self._sample_indices(key, num_rows), num_rows)
        eligible_rows, num_eligible = find_eligible_rows(copies)
        positions = self._sample_positions(key, num_rows, jnp.maximum(num_eligible, 1))
        return count_occurrences(eligible_rows[positions], num_rows, num_eligible)

    def _mark_in_bag(self, is_drawn: Array) -> Array:
        prefix_sums = jnp.cumsum(jnp.pad(is_drawn, (self.length, self.length - 1)))
        return prefix_sums[2 * self.length - 1 :] > prefix_sums[: len(is_drawn)]

    def _make_jackknife_groups(self, num_rows: int, max_groups: int) -> JackknifeGroups:
        group_size = self.length * -(-num_rows // (self.length * max_groups))
        return JackknifeGroups.from_consecutive_rows(np.arange(num_rows), group_size)
