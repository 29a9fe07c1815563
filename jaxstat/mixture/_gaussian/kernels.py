"""The kernels of a pass over the data, and the choice among them.

A kernel maps a block of rows to each component's sums of the features [1, x, xxᵀ], and to the
block's log-likelihood.

- A centered kernel whitens the rows by each component. It is accurate at any separation.
- A product kernel shares one set of features among all components and chains, so both halves of
  the pass are matrix products. It is several times faster with many columns, but it loses
  precision by cancellation on distant, narrow clusters.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from jaxstat._core.numerics import linalg
from jaxstat._core.numerics.batch_sizes import compute_batch_sizes, round_up_to_simd_width
from jaxstat._core.numerics.double_word import DoubleWord
from jaxstat._core.numerics.reduction import NUM_TILES
from jaxstat.mixture._data.dataset import Dataset
from jaxstat.mixture._gaussian import kernels_gpu
from jaxstat.mixture._gaussian.density import (
    compute_whitened_log_joint,
    whiten_rows,
)
from jaxstat.mixture._gaussian.distribution import GaussianMixture
from jaxstat.mixture._gaussian.features import Components, count_features
from jaxstat.mixture._model.assignment import Assigner
from jaxstat.mixture._model.capabilities import PassOptions

# On a CPU, up to this many sums are faster as reductions than as a matrix product.
MAX_REDUCED_SUMS = 16
# XLA gives a GPU kernel at most 96 operands and results, of which a few are not the components'.
MAX_KERNEL_VALUES = 84
# Beyond this many columns, a GPU whitens rows faster with a matrix product.
MAX_WHITENED_DIM = 32
# Up to this many components, a GPU assigns a row in one kernel if the sums over them are unrolled.
MAX_UNROLLED_COMPONENTS = 32

type CenteredKernel = Callable[[Components, DoubleWord, Assigner], tuple[Array, Array]]
# The features are computed by a call, so that they stay inside a conditional's branch.
type ProductKernel = Callable[[Array, Callable[[], Array], Assigner], tuple[Array, Array]]


@dataclasses.dataclass(frozen=True)
class KernelChoice:
    """How a platform computes a pass for one size of model."""

    centered: CenteredKernel
    product: ProductKernel | None
    """None where it would be slower than `centered`."""
    sum_moments: Callable[[Array, Array, bool], Array]
    """The second half of `centered`, for rows whose missing values have been imputed."""
    is_unrolled: bool
    block_size: int
    workspace_bytes: int


def select_kernel(model: GaussianMixture, dataset: Dataset, options: PassOptions) -> KernelChoice:
    """Choose the kernels and the block size for `dataset.platform`."""
    num_components, dim, max_missing = model.num_components, model.dim, dataset.max_missing_per_row
    num_features = count_features(dim, model.structure.is_dense)
    values_per_row = max(num_components * dim, count_features(dim, True))
    has_frequencies = options.is_sampling and dataset.has_frequencies
    centered: CenteredKernel
    product: ProductKernel | None
    if dataset.platform == "cpu":
        max_block_values, max_rows = (2**17, 4096) if options.is_batched else (2**21, 8192)
        max_rows = 1024 if max_missing else max_rows
        max_rows = int(np.clip(max_block_values // values_per_row, 256, max_rows))
        block_size = round_up_to_simd_width(compute_batch_sizes(dataset.num_rows, max_rows)[1])
        is_small = num_components * num_features <= MAX_REDUCED_SUMS
        centered, moments = run_centered, sum_moments
        product = _run_reduced_product if is_small and not options.is_batched else run_product
    else:
        max_block_values = 2**23 if options.is_batched else 2**28
        max_rows = max(256, max_block_values // (values_per_row * (1 + max_missing)))
        block_size = -(-compute_batch_sizes(dataset.num_rows, max_rows)[1] // NUM_TILES) * NUM_TILES
        # A component's sums are results of its kernel, and its inputs are operands and results.
        num_values = num_features + 2 * (dim + 1)
        # Rows with a low word cost more to whiten again, so XLA stores them at fewer columns.
        max_values = MAX_KERNEL_VALUES - (dim + 1 if dataset.has_low_parts else 0)
        moments, product = kernels_gpu.sum_moments, None
        if num_components * num_values <= MAX_KERNEL_VALUES and not has_frequencies:
            centered = functools.partial(
                kernels_gpu.run_fused,
                needs_statistics=options.needs_statistics,
                needs_likelihood=not options.is_sampling,
            )
        elif num_values <= max_values or (not options.needs_statistics and dim <= MAX_WHITENED_DIM):
            centered = kernels_gpu.run_two_stage
        else:
            centered, moments, product = run_centered, sum_moments, kernels_gpu.run_product
    values_per_component = block_size * (dim + 2) * (1 + max_missing) + 8 * dim * dim
    return KernelChoice(
        centered=centered,
        product=None if has_frequencies else product,
        sum_moments=moments,
        is_unrolled=dataset.platform != "cpu" and num_components <= MAX_UNROLLED_COMPONENTS,
        block_size=block_size,
        workspace_bytes=num_components * values_per_component * model.dtype.itemsize,
    )


def is_product_faster_unbatched(model: GaussianMixture, dataset: Dataset) -> bool:
    """Return whether the product kernel is faster even if the features serve only one model.

    The costs are nanoseconds per row on a CPU. A GPU computes the features once for all steps.
    """
    num_components, dim = model.num_components, model.dim
    product_cost = count_features(dim, model.structure.is_dense) * (1 / 4 + num_components / 80)
    centered_cost = num_components * dim * (0.85 + dim / 75)
    return dataset.platform != "cpu" or product_cost < centered_cost


def run_centered(
    components: Components, rows: DoubleWord, assigner: Assigner
) -> tuple[Array, Array]:
    """The centered kernel, which stores the `(K, D, N)` whitened rows."""
    whitened = whiten_rows(components.transform.locations, components.transform.whitening, rows)
    responsibilities, log_densities = assigner.assign(
        compute_whitened_log_joint(components.log_normalizers, whitened)
    )
    return sum_moments(responsibilities, whitened, components.is_dense), log_densities.sum()


def sum_moments(
    responsibilities: Float[Array, "components rows"],
    whitened: Float[Array, "components dim rows"],
    is_dense: bool,
) -> Float[Array, "components features"]:
    """Sum the features of each component's whitened rows."""
    dim, weighted = whitened.shape[1], responsibilities[:, None] * whitened
    if not is_dense:
        second_moment = (weighted * whitened).sum(2)
    elif dim <= linalg.MAX_UNROLLED_SIZE:
        second_moment = (weighted[:, :, None] * whitened[:, None]).sum(3)[:, *np.tril_indices(dim)]
    else:
        second_moment = jnp.einsum("kdn,ken->kde", weighted, whitened, precision="highest")
        second_moment = second_moment[:, *np.tril_indices(dim)]
    return jnp.concatenate(
        [responsibilities.sum(1, keepdims=True), weighted.sum(2), second_moment], 1
    )


def run_product(
    coefficients: Array, get_features: Callable[[], Array], assigner: Assigner
) -> tuple[Array, Array]:
    """The product kernel."""
    features = get_features()
    responsibilities, log_densities = _assign_by_product(coefficients, features, assigner)
    return jnp.matmul(responsibilities, features.T, precision="highest"), log_densities.sum()


def _run_reduced_product(
    coefficients: Array, get_features: Callable[[], Array], assigner: Assigner
) -> tuple[Array, Array]:
    features = get_features()
    responsibilities, log_densities = _assign_by_product(coefficients, features, assigner)
    return (responsibilities[:, None] * features[None]).sum(2), log_densities.sum()


def _assign_by_product(
    coefficients: Array, features: Array, assigner: Assigner
) -> tuple[Array, Array]:
    return assigner.assign(jnp.matmul(coefficients, features, precision="highest"))
