"""The pass over the data: statistics under responsibilities (EM) or sampled labels (Gibbs)."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
from jax import Array, lax
from jax.typing import ArrayLike

from jaxstat._core.numerics import variates
from jaxstat._core.numerics.batch_sizes import compute_batch_sizes, round_up_to_simd_width
from jaxstat._core.numerics.compiler_workarounds import reduce_all_over_vmap
from jaxstat._core.numerics.double_word import DoubleWord, add_double_words, is_double_word
from jaxstat.mixture._data.dataset import Dataset
from jaxstat.mixture._model.assignment import Assigner
from jaxstat.mixture._model.capabilities import (
    BlockKernel,
    BlockSums,
    FusedKernels,
    KernelCost,
    PassOptions,
)
from jaxstat.mixture._model.speculation import SpecializedDataset, get_missing_levels
from jaxstat.mixture._protocol import Mixture, SufficientStatistics, get_family

# The maximum block size of a family without fused kernels.
MAX_BLOCK_SIZE = 4096


def compute_expected_statistics(
    model: Mixture,
    dataset: Dataset,
    *,
    max_cancellation: ArrayLike | None = None,
) -> tuple[SufficientStatistics, DoubleWord]:
    """The E-step: return the statistics under the responsibilities, and the log-likelihood.

    Args:
        max_cancellation: the factor by which a faster kernel may magnify rounding errors, for all
            components or for each. None selects the most accurate kernel.
    """
    return _run_pass(None, model, dataset, PassOptions(is_batched=False), max_cancellation)


def sample_statistics(
    key: Array, model: Mixture, dataset: Dataset, *, max_cancellation: ArrayLike | None = None
) -> SufficientStatistics:
    """Sample the labels and the missing values given `model`, and return their statistics."""
    options = PassOptions(is_batched=True, is_sampling=True)
    return _run_pass(key, model, dataset, options, max_cancellation)[0]


def compute_log_likelihood(
    model: Mixture,
    dataset: Dataset,
    *,
    is_batched: bool = False,
    max_cancellation: ArrayLike | None = None,
) -> DoubleWord:
    """Return the weighted sum of the rows' log densities."""
    options = PassOptions(is_batched, needs_statistics=False)
    return _run_pass(None, model, dataset, options, max_cancellation)[1]


def sum_statistics[Statistics: SufficientStatistics](
    model: Mixture, statistics: Sequence[Statistics]
) -> Statistics:
    """Add the statistics of disjoint sets of rows, all computed at `model`."""
    return get_family(model).sum_statistics(statistics)


def compute_max_cancellation(
    model: Mixture, dataset: Dataset, step_resolution: Array, is_unbatched: bool
) -> Array | None:
    """Return the `max_cancellation` of an EM step.

    Args:
        step_resolution: the shortest step, in nats per row, that must exceed the rounding error.
        is_unbatched: whether no other model takes this step together with `model`.
    """
    family = get_family(model)
    if not isinstance(family, FusedKernels):
        return None
    return family.compute_max_cancellation(model, dataset, step_resolution, is_unbatched)


def get_kernel_cost(model: Mixture, dataset: Dataset, *, is_batched: bool) -> KernelCost:
    """Return the block size of a pass, and its workspace per model."""
    family = get_family(model)
    if isinstance(family, FusedKernels):
        return family.get_kernel_cost(model, dataset, PassOptions(is_batched))
    block_size = round_up_to_simd_width(compute_batch_sizes(dataset.num_rows, MAX_BLOCK_SIZE)[1])
    num_values = model.num_components * (model.dim + 2) * block_size
    return KernelCost(block_size, num_values * model.dtype.itemsize)


@dataclasses.dataclass
class _DefaultKernel:
    """The `BlockKernel` of a family without fused kernels: density, then assignment, then sums."""

    model: Mixture
    block_size: int
    is_unrolled: bool = False

    def accumulate(
        self,
        rows: DoubleWord,
        assigner: Assigner,
        observed_mask: Array | None,
        max_missing: int,
        imputation_key: Array | None,
    ) -> BlockSums:
        family = get_family(self.model)
        if observed_mask is not None:
            raise ValueError(f"{type(family).__name__} does not support missing values.")
        log_joint = family.compute_log_joint(self.model, rows)
        responsibilities, log_densities = assigner.assign(log_joint)
        statistics = family.accumulate_statistics(self.model, rows, responsibilities)
        return BlockSums(statistics, log_densities.sum())

    def build_statistics(self, totals: BlockSums) -> SufficientStatistics:
        return jax.tree.map(DoubleWord.rounded, totals.statistics, is_leaf=is_double_word)


def _run_pass(
    key: Array | None,
    model: Mixture,
    dataset: Dataset,
    options: PassOptions,
    max_cancellation: ArrayLike | None,
) -> tuple[SufficientStatistics, DoubleWord]:
    family, dataset = get_family(model), SpecializedDataset.from_dataset(dataset)
    kernel: BlockKernel
    if isinstance(family, FusedKernels):
        kernel = family.make_kernel(model, dataset, options, max_cancellation)
    else:
        cost = get_kernel_cost(model, dataset, is_batched=options.is_batched)
        kernel = _DefaultKernel(model, cost.block_size)

    if dataset.missing_ranges is None:
        levels = get_missing_levels(dataset, family)
        accumulate = functools.partial(_accumulate_block, kernel, dataset, key, levels)
        totals = dataset.reduce_blocks(
            accumulate, block_size=kernel.block_size, align_blocks=options.is_sampling
        )
        return kernel.build_statistics(totals), totals.log_likelihood

    range_totals = []
    for start, stop, level in dataset.missing_ranges:
        range_key = None if key is None else jax.random.fold_in(key, start)
        rows = dataset.take_rows(slice(start, stop))
        accumulate = functools.partial(_accumulate_block, kernel, dataset, range_key, [level])
        block_size = min(kernel.block_size, rows.num_rows)
        range_totals.append(rows.reduce_blocks(accumulate, block_size=block_size))
    totals = jax.tree.map(add_double_words, *range_totals, is_leaf=is_double_word)
    return kernel.build_statistics(totals), totals.log_likelihood


def _accumulate_block(
    kernel: BlockKernel,
    dataset: SpecializedDataset,
    key: Array | None,
    missing_levels: list[int],
    block_index: Array,
    block: tuple[DoubleWord, Array | None, Array | None],
    weights: Array,
) -> BlockSums:
    rows, labels, observed_mask = block
    label_key = imputation_key = None if key is None else jax.random.fold_in(key, block_index)
    if label_key is not None and observed_mask is not None:
        label_key, imputation_key = jax.random.split(label_key)

    assigner = Assigner(weights, labels, is_unrolled=kernel.is_unrolled)
    if label_key is not None and dataset.has_frequencies:
        assigner = dataclasses.replace(assigner, key=label_key, max_weight=dataset.max_weight)
    elif label_key is not None:
        uniforms = variates.sample_uniform(label_key, len(weights), weights.dtype)
        assigner = dataclasses.replace(assigner, uniforms=uniforms)
    if observed_mask is None:
        return kernel.accumulate(rows, assigner, None, 0, None)

    # The rows are sorted by their number of missing values, so most blocks take a low level.
    max_missing = (~observed_mask).sum(0).max()
    index = sum(~reduce_all_over_vmap(max_missing <= level) * 1 for level in missing_levels[:-1])
    branches = [
        functools.partial(kernel.accumulate, rows, assigner, observed_mask, level, imputation_key)
        for level in missing_levels
    ]
    return lax.switch(index, branches)
