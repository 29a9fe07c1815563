"""What a GPU run derives from the dataset before its loop, so that no step branches on it."""

import itertools
from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import numpy as np
from jax import Array

from jaxstat._core.execution import Executor
from jaxstat._core.pytree import construct_unchecked, pytree, replace, static
from jaxstat._core.tracing import is_eager
from jaxstat.mixture._data.dataset import Dataset
from jaxstat.mixture._model.capabilities import FusedKernels, PassOptions
from jaxstat.mixture._protocol import ComponentFamily, Mixture, get_family

# Ranges of rows end at multiples of 1/32 of the rows, so that similar data shares a program.
RANGE_RESOLUTION = 32
# With more rows per column, continuous data is assumed to give estimates of full rank.
FULL_RANK_ROWS_PER_COLUMN = 64


class MissingRange(NamedTuple):
    """Consecutive rows that each have at most `max_missing` missing values."""

    start: int
    stop: int
    max_missing: int


@pytree
class SpecializedDataset(Dataset):
    """A `Dataset` with static bounds, for the duration of one call. It is never in a result."""

    features: Array | None
    """The result of `FusedKernels.precompute_features`."""
    is_speculative: bool = static()
    """Whether passes use the fastest kernel, and return NaN where it would be inaccurate."""
    max_weight: int | None = static()
    """A power of two that no frequency weight exceeds."""
    missing_ranges: tuple[MissingRange, ...] | None = static()

    @classmethod
    def from_dataset(cls, dataset: Dataset) -> "SpecializedDataset":
        """Return `dataset` with defaults for the fields that it does not have."""
        defaults = dict.fromkeys(("features", "max_weight", "missing_ranges"))
        return construct_unchecked(cls, **defaults | {"is_speculative": False} | vars(dataset))

    @property
    def has_frequencies(self) -> bool:
        return self.has_weights and self.max_weight != 1

    def sample_rows(self, get_masses: Callable[[Self], Array] | None, num_samples: int) -> Self:
        ranges = self.missing_ranges and (MissingRange(0, num_samples, self.max_missing_per_row),)
        return replace(super().sample_rows(get_masses, num_samples), missing_ranges=ranges)


def get_missing_levels(dataset: Dataset, family: ComponentFamily) -> list[int]:
    """Return the bounds on the missing values per row for which a pass has a kernel."""
    levels = family.get_missing_levels() if isinstance(family, FusedKernels) else ()
    max_missing = dataset.max_missing_per_row
    return [level for level in levels if level < max_missing] + [max_missing]


def specialize_dataset(dataset: Dataset, family: ComponentFamily, *, is_sampling: bool) -> Dataset:
    """Read from a concrete dataset the bounds that a GPU would otherwise test in every pass."""
    if dataset.platform == "cpu" or not dataset.is_in_memory or not is_eager(dataset):
        return dataset
    has_full_rank = dataset.num_rows > FULL_RANK_ROWS_PER_COLUMN * dataset.dim
    if not is_sampling and has_full_rank and not np.asarray(dataset.grid_step).any():
        dataset = replace(dataset, grid_step=None)
    if is_sampling and dataset.has_frequencies:
        max_weight = 1 << (int(dataset.get_row_weights().max()) - 1).bit_length()
        dataset = replace(SpecializedDataset.from_dataset(dataset), max_weight=max_weight)
    if dataset.max_missing_per_row:
        ranges = _find_missing_ranges(dataset, get_missing_levels(dataset, family))
        dataset = replace(SpecializedDataset.from_dataset(dataset), missing_ranges=ranges)
    return dataset


def _find_missing_ranges(dataset: Dataset, levels: list[int]) -> tuple[MissingRange, ...]:
    row_counts = np.asarray(_count_rows_by_level(dataset.observed_mask, np.array(levels)))
    stops = (row_counts / dataset.num_rows * RANGE_RESOLUTION).astype(int)
    stops = stops * dataset.num_rows // RANGE_RESOLUTION
    # The last range also takes the rows of weight zero, which may have more missing values.
    bounds = itertools.pairwise([0, *stops[:-1].tolist(), dataset.num_rows])
    return tuple(
        MissingRange(start, stop, level)
        for (start, stop), level in zip(bounds, levels, strict=True)
        if start < stop
    )


@jax.jit
def _count_rows_by_level(observed_mask: Array, levels: Array) -> Array:
    return ((~observed_mask).sum(0)[None] <= levels[:, None]).sum(1)


def prepare_speculation(
    model: Mixture, dataset: Dataset, executor: Executor, *, is_sampling: bool
) -> SpecializedDataset | None:
    """Return the dataset for speculative passes, or None if `model` has no kernel for them."""
    family, options = get_family(model), PassOptions(is_sampling, is_sampling)
    if dataset.platform == "cpu" or not isinstance(family, FusedKernels):
        return None
    if not family.has_speculative_kernel(model, dataset, options):
        return None
    features = family.precompute_features(model, dataset, options, executor.memory_budget)
    return replace(SpecializedDataset.from_dataset(dataset), features=features, is_speculative=True)


def is_speculative(dataset: Dataset) -> bool:
    """Return whether a step on `dataset` may signal failure with NaN."""
    return isinstance(dataset, SpecializedDataset) and dataset.is_speculative
