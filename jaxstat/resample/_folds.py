"""Folds for cross-validation, as train and test weights."""

import functools
import heapq
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxstat._core.execution.memory import check_device_memory
from jaxstat._core.pytree import pytree, static
from jaxstat._core.tracing import get_float_dtype
from jaxstat._core.types import DataLike, HostOrDeviceArray
from jaxstat._core.validation.arguments import validate_integer
from jaxstat._core.validation.labels import encode_labels
from jaxstat.resample._base_scheme import check_length
from jaxstat.resample._event_times import Duration, validate_event_times


class FoldAssignment(NamedTuple):
    num_folds: int
    test_folds: HostOrDeviceArray
    """The fold that tests each row, or -1 if none does."""


class Folds:
    """A split of rows into folds. Folds are pytrees, and also work as scikit-learn's `cv=`."""

    def weights(self, num_rows: int) -> tuple[Array, Array]:
        """Return the train and the test weights, each `(num_folds, num_rows)` of zeros and ones.

        Raises:
            ValueError: if the folds do not apply to `num_rows` rows, or exceed the memory.
        """
        num_folds, test_folds = self._assign_rows(num_rows)
        check_device_memory(
            2 * num_folds * len(test_folds) * get_float_dtype().itemsize,
            f"The weights of {num_folds:,} folds of {len(test_folds):,} rows",
            "Use fewer folds, or iterate over split().",
        )
        return _compute_weights(self, test_folds, num_folds)

    def split(
        self, X: DataLike, y: object = None, groups: object = None
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Iterate over each fold's train and test row indices. Only the length of `X` is used."""
        num_folds, test_folds = self._assign_rows(_count_rows(X))
        return (
            (
                np.flatnonzero(self._mark_training_rows(fold, test_folds)),
                np.flatnonzero(test_folds == fold),
            )
            for fold in range(num_folds)
        )

    def get_n_splits(
        self, X: DataLike | None = None, y: object = None, groups: object = None
    ) -> int:
        """Return the number of folds. Only `LeaveOneOut` requires `X`."""
        return self._count_folds(None if X is None else _count_rows(X))

    def _assign_rows(self, num_rows: int) -> FoldAssignment:
        num_rows = validate_integer("num_rows", num_rows, 2)
        if (num_folds := self._count_folds(num_rows)) > num_rows:
            raise ValueError(f"num_folds is {num_folds}, but the data has only {num_rows} rows.")
        return FoldAssignment(num_folds, self._get_test_folds(num_rows))

    def _count_folds(self, num_rows: int | None) -> int:
        return self.num_folds  # type: ignore[attr-defined]

    def _get_test_folds(self, num_rows: int) -> HostOrDeviceArray:
        raise NotImplementedError

    def _mark_training_rows(
        self, fold: Array | int, test_folds: HostOrDeviceArray
    ) -> HostOrDeviceArray:
        return test_folds != fold


def _count_rows(data: DataLike) -> int:
    shape = getattr(data, "shape", None)  # A sparse matrix has no length.
    return shape[0] if shape else len(data)  # type: ignore[arg-type]


@functools.partial(jax.jit, static_argnames="num_folds")
def _compute_weights(folds: Folds, test_folds: Array, num_folds: int) -> tuple[Array, Array]:
    def compute_masks(fold: Array) -> tuple[Array, Array]:
        return jnp.asarray(folds._mark_training_rows(fold, test_folds)), test_folds == fold

    train, test = jax.vmap(compute_masks)(jnp.arange(num_folds))
    return train.astype(get_float_dtype()), test.astype(get_float_dtype())


def _assign_consecutive_folds(num_rows: int, num_folds: int) -> np.ndarray:
    """Return each row's fold. Fold sizes differ by at most one, and larger folds come first."""
    folds = np.arange(num_folds)
    return np.repeat(folds, num_rows // num_folds + (folds < num_rows % num_folds))


@pytree
class LeaveOneOut(Folds):
    """One fold per row."""

    def _count_folds(self, num_rows: int | None) -> int:
        if num_rows is None:
            raise ValueError("LeaveOneOut has one fold per row, so get_n_splits requires X.")
        return num_rows

    def _get_test_folds(self, num_rows: int) -> np.ndarray:
        return np.arange(num_rows)


@pytree
class KFold(Folds):
    """Folds of nearly equal size.

    Args:
        num_folds: at least 2.
        shuffle: whether rows are assigned at random, as sorted data requires, or consecutively.
        seed: the seed of the shuffle.
    """

    num_folds: int = static()
    shuffle: bool = static()
    seed: int = static()

    def __init__(self, num_folds: int = 5, *, shuffle: bool = True, seed: int = 0) -> None:
        vars(self).update(
            num_folds=validate_integer("num_folds", num_folds, 2),
            shuffle=bool(shuffle),
            seed=validate_integer("seed", seed, 0),
        )

    def _get_test_folds(self, num_rows: int) -> np.ndarray:
        folds = _assign_consecutive_folds(num_rows, self.num_folds)
        return np.random.default_rng(self.seed).permutation(folds) if self.shuffle else folds


@pytree
class GroupFold(Folds):
    """Folds that split no group.

    Args:
        groups: the group of each row.
        num_folds: the number of folds, which then have nearly equal sizes. The default is one fold
            per group, in sorted order.
    """

    test_folds: HostOrDeviceArray
    num_folds: int = static()

    def __init__(self, groups: DataLike, num_folds: int | None = None) -> None:
        labels, codes = encode_labels("groups", groups)
        min_groups = 2 if num_folds is None else validate_integer("num_folds", num_folds, 2)
        if len(labels) < min_groups:
            raise ValueError(
                f"groups must have at least {min_groups} distinct values; got {len(labels)}."
            )
        if num_folds is None:
            test_folds, num_folds = codes, len(labels)
        else:
            test_folds = _balance_groups(np.bincount(codes), num_folds)[codes]
        vars(self).update(test_folds=test_folds.astype(np.int32), num_folds=int(num_folds))

    def __repr__(self) -> str:
        return f"GroupFold({len(self.test_folds)} rows, num_folds={self.num_folds})"

    def _get_test_folds(self, num_rows: int) -> HostOrDeviceArray:
        check_length("groups", len(self.test_folds), num_rows)
        return self.test_folds


def _balance_groups(group_sizes: np.ndarray, num_folds: int) -> np.ndarray:
    """Assign each group, from the largest down, to the fold that is currently smallest."""
    group_folds, heap = np.empty(len(group_sizes), int), [(0, fold) for fold in range(num_folds)]
    for group in np.argsort(-group_sizes, kind="stable"):
        fold_size, fold = heap[0]
        group_folds[group] = fold
        heapq.heapreplace(heap, (fold_size + int(group_sizes[group]), fold))
    return group_folds


@pytree
class TimeFold(Folds):
    """Rows in time order, split into `num_folds + 1` segments, each predicted from earlier rows.

    The first segment includes the remainder of the rows, and is never tested.

    Args:
        num_folds: the number of test segments.
        gap: the number of rows before a test segment that are excluded from its training rows.
    """

    num_folds: int = static()
    gap: int = static()

    def __init__(self, num_folds: int = 5, *, gap: int = 0) -> None:
        vars(self).update(
            num_folds=validate_integer("num_folds", num_folds), gap=validate_integer("gap", gap, 0)
        )

    def _get_test_folds(self, num_rows: int) -> np.ndarray:
        fold_size = num_rows // (self.num_folds + 1)
        num_untested = num_rows - fold_size * self.num_folds
        if fold_size == 0 or num_untested <= self.gap:
            raise ValueError(f"{self!r} leaves an empty fold on data of {num_rows} rows.")
        segment_sizes = [num_untested] + [fold_size] * self.num_folds
        return np.repeat(np.arange(-1, self.num_folds), segment_sizes)

    def _mark_training_rows(
        self, fold: Array | int, test_folds: HostOrDeviceArray
    ) -> HostOrDeviceArray:
        return (test_folds < fold).sum() - self.gap > np.arange(len(test_folds))


@pytree
class PurgedFold(Folds):
    """Folds of events with consecutive starts, each trained on the events that do not overlap it.

    Args:
        first, last: the inclusive interval of each event, as integers, floats or dates. The events
            may be in any order.
        num_folds: at least 2.
        embargo: the length of time after a fold's last end in which no training event may start.

    Raises:
        ValueError: if a fold has no training event.
    """

    test_folds: HostOrDeviceArray
    first_later_folds: HostOrDeviceArray
    """For each event, the first fold that starts after the event ends."""
    start_ranks: HostOrDeviceArray
    """For each event, the rank of its start."""
    embargo_end_ranks: HostOrDeviceArray
    """For each fold, the rank of the first start after its embargo."""
    num_folds: int = static()

    def __init__(
        self, first: DataLike, last: DataLike, *, num_folds: int = 5, embargo: Duration = 0
    ) -> None:
        times = validate_event_times(first, last)
        num_folds, num_events = validate_integer("num_folds", num_folds, 2), len(times.first)
        duration = times.validate_duration("embargo", embargo)
        if times.first.dtype.kind == "i":
            if 0 < duration < 1 and times.unit is None:
                raise ValueError(
                    f"embargo is {duration}, which is less than one step of first and last. It is "
                    "a length of time, not a fraction of the data."
                )
            duration = int(min(duration, times.last.max()))
        else:  # Equal times often differ by rounding error.
            duration += 1e-12 * (duration + times.last.max())
        if num_folds > num_events:
            raise ValueError(f"num_folds is {num_folds}, but there are {num_events} events.")
        order = np.argsort(times.first, kind="stable")
        sorted_starts, start_ranks = times.first[order], np.argsort(order)
        sorted_folds = _assign_consecutive_folds(num_events, num_folds)
        fold_offsets = np.searchsorted(sorted_folds, np.arange(num_folds))
        fold_ends = np.maximum.reduceat(times.last[order], fold_offsets)
        vars(self).update(
            test_folds=sorted_folds[start_ranks],
            first_later_folds=np.searchsorted(sorted_starts[fold_offsets], times.last, "right"),
            start_ranks=start_ranks,
            embargo_end_ranks=np.searchsorted(sorted_starts, fold_ends + duration, "right"),
            num_folds=num_folds,
        )
        has_earlier_events = np.arange(num_folds) >= self.first_later_folds.min()
        if (is_empty := ~has_earlier_events & (self.embargo_end_ranks == num_events)).any():
            raise ValueError(
                f"Every event overlaps fold {is_empty.argmax()} or its embargo, so it has no "
                "training event: raise num_folds or lower embargo."
            )

    def __repr__(self) -> str:
        return f"PurgedFold({len(self.test_folds)} events, num_folds={self.num_folds})"

    def _get_test_folds(self, num_rows: int) -> HostOrDeviceArray:
        check_length("first", len(self.test_folds), num_rows)
        return self.test_folds

    def _mark_training_rows(
        self, fold: Array | int, test_folds: HostOrDeviceArray
    ) -> HostOrDeviceArray:
        return (self.first_later_folds <= fold) | (self.start_ranks >= self.embargo_end_ranks[fold])
