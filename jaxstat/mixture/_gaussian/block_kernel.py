"""The Gaussian `BlockKernel`, which sends each block of rows to one of the kernels."""

import functools

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxstat._core.numerics.compiler_workarounds import reduce_all_over_vmap
from jaxstat._core.numerics.double_word import DoubleWord, add_double_words
from jaxstat._core.pytree import tree_where
from jaxstat.conjugate._normal_inverse_wishart_update import WhiteningTransform
from jaxstat.mixture._data.dataset import Dataset
from jaxstat.mixture._gaussian.density import compute_whitened_log_joint
from jaxstat.mixture._gaussian.distribution import GaussianMixture
from jaxstat.mixture._gaussian.features import (
    Components,
    compute_coefficients,
    compute_features,
    count_features,
    make_common_transform,
    unpack_sums,
)
from jaxstat.mixture._gaussian.kernels import is_product_faster_unbatched, select_kernel
from jaxstat.mixture._gaussian.kernels_gpu import tile_features
from jaxstat.mixture._gaussian.missing_values import marginalize_missing
from jaxstat.mixture._gaussian.statistics import Statistics
from jaxstat.mixture._model.assignment import Assigner
from jaxstat.mixture._model.capabilities import BlockSums, PassOptions
from jaxstat.mixture._model.speculation import SpecializedDataset

# At this limit, the product kernel's error is about 4e-4 of a covariance in float32.
MAX_EM_CANCELLATION = 1000.0


class GaussianBlockKernel:
    """Complete rows take the product kernel where it is accurate, and otherwise the centered one.

    A CPU chooses in each pass. A speculative pass on a GPU always takes the product kernel, and
    returns NaN if that is inaccurate.
    """

    def __init__(
        self,
        model: GaussianMixture,
        dataset: Dataset,
        options: PassOptions,
        max_cancellation: ArrayLike | None,
    ) -> None:
        self.model, self.dataset = model, SpecializedDataset.from_dataset(dataset)
        self.choice = select_kernel(model, dataset, options)
        self.is_unrolled = self.choice.is_unrolled
        has_features = self.dataset.features is not None
        self.block_size = dataset.num_rows if has_features else self.choice.block_size
        self.components = Components.from_model(model)
        self.transform = self.components.transform
        """The coordinates of the complete rows' sums."""
        self.product = None

        allows_product = dataset.platform == "cpu" or self.dataset.is_speculative
        if self.choice.product is None or max_cancellation is None or not allows_product:
            return
        common = make_common_transform(model, dataset)
        coefficients, cancellation = compute_coefficients(
            self.components, common, dataset.max_abs_deviation
        )
        self.product = functools.partial(self.choice.product, coefficients)
        is_accurate = lax.stop_gradient(cancellation) < max_cancellation
        if self.dataset.is_speculative:
            self.is_accurate, self.transform = is_accurate.all(), common
        else:
            self.is_accurate = reduce_all_over_vmap(is_accurate)
            self.transform = tree_where(self.is_accurate, common, self.transform)

    def accumulate(
        self,
        rows: DoubleWord,
        assigner: Assigner,
        observed_mask: Array | None,
        max_missing: int,
        imputation_key: Array | None,
    ) -> BlockSums:
        # Complete and incomplete rows have separate sums, since their coordinates may differ.
        if observed_mask is not None and max_missing:
            sums, log_likelihood = self._run_incomplete(
                rows, assigner, observed_mask, max_missing, imputation_key
            )
            return BlockSums(jnp.zeros_like(sums), log_likelihood, sums)

        run_centered = functools.partial(self.choice.centered, self.components, rows, assigner)
        get_features = functools.partial(self._get_features, rows)
        if self.product is None:
            sums, log_likelihood = run_centered()
        elif self.dataset.is_speculative:
            results = self.product(get_features, assigner)
            sums, log_likelihood = (jnp.where(self.is_accurate, x, jnp.nan) for x in results)
        else:
            run_product = functools.partial(self.product, get_features, assigner)
            sums, log_likelihood = lax.cond(self.is_accurate, run_product, run_centered)
        incomplete_sums = None if observed_mask is None else jnp.zeros_like(sums)
        return BlockSums(sums, log_likelihood, incomplete_sums)

    def build_statistics(self, totals: BlockSums) -> Statistics:
        complete, incomplete = totals.statistics, totals.incomplete_statistics
        if incomplete is None:
            return self._unpack(complete, self.transform)
        if self.product is None:
            return self._unpack(add_double_words(complete, incomplete), self.transform)
        statistics = self._unpack(complete, self.transform)
        return statistics + self._unpack(incomplete, self.components.transform)

    def _unpack(self, sums: DoubleWord, transform: WhiteningTransform) -> Statistics:
        moments = unpack_sums(sums.rounded(), self.model.dim, self.components.is_dense)
        return Statistics(*moments, transform, self.model.covariance)

    def _get_features(self, rows: DoubleWord) -> Array:
        if self.dataset.features is not None:
            return self.dataset.features
        features = compute_features(rows, self.dataset, self.model.structure)
        return tile_features(features) if self.dataset.is_speculative else features

    def _run_incomplete(
        self,
        rows: DoubleWord,
        assigner: Assigner,
        observed_mask: Array,
        max_missing: int,
        key: Array | None,
    ) -> tuple[Array, Array]:
        """The centered kernel for rows with at most `max_missing` missing values each."""
        transform, log_normalizers, is_dense = self.components
        imputed = marginalize_missing(
            transform.locations, transform.whitening, rows, observed_mask, max_missing
        )
        log_joint = compute_whitened_log_joint(log_normalizers, imputed.whitened)
        responsibilities, log_densities = assigner.assign(log_joint + imputed.log_corrections)
        scatter: Array | None
        if key is None:
            whitened, scatter = imputed.whitened, imputed.compute_expected_scatter(responsibilities)
        else:
            whitened, scatter = imputed.sample(key, responsibilities, assigner.key is not None)
        sums = self.choice.sum_moments(responsibilities, whitened, is_dense)
        if scatter is not None:
            dim = self.model.dim
            entries = scatter[:, *np.tril_indices(dim)] if is_dense else scatter[..., 0]
            sums = sums.at[:, dim + 1 :].add(entries)
        return sums, log_densities.sum()


def compute_max_cancellation(
    model: GaussianMixture, dataset: Dataset, step_resolution: Array, is_unbatched: bool
) -> Array | None:
    """Return the limit at which the rounding error is far below `step_resolution`."""
    if is_unbatched and not is_product_faster_unbatched(model, dataset):
        return None
    num_columns = model.cholesky_factors.shape[-1]
    max_error = jnp.sqrt(step_resolution / (100 * model.dim * (num_columns + 1)))
    limit = jnp.maximum(max_error / jnp.finfo(model.dtype).eps, 16 * model.dim)
    return jnp.minimum(limit, MAX_EM_CANCELLATION)


def precompute_features(
    model: GaussianMixture, dataset: Dataset, options: PassOptions, memory_budget: int
) -> Array | None:
    """Return the tiled features of all rows, or None if a pass must compute them by block."""
    values_per_row = count_features(model.dim, model.structure.is_dense) + 3 * model.num_components
    if values_per_row * dataset.num_rows * model.dtype.itemsize > memory_budget:
        return None
    # Both kernels must use the same blocks to sample the same labels.
    is_one_block = select_kernel(model, dataset, options).block_size >= dataset.num_rows
    if not dataset.is_in_memory or (options.is_sampling and not is_one_block):
        return None
    return tile_features(compute_features(dataset.rows, dataset, model.structure))
