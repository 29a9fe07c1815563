"""The GPU's kernels, written so that XLA stores as little as possible that grows with the rows."""

import functools
import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from jaxstat._core.numerics import linalg
from jaxstat._core.numerics.batch_sizes import compute_batch_sizes
from jaxstat._core.numerics.double_word import DoubleWord
from jaxstat._core.numerics.reduction import sum_terms
from jaxstat._core.tracing import get_device
from jaxstat.conjugate._normal_inverse_wishart_update import WhiteningTransform
from jaxstat.mixture._gaussian.density import clip_whitened
from jaxstat.mixture._gaussian.features import Components, count_features, get_feature_indices
from jaxstat.mixture._model.assignment import Assigner

# A matrix product sums at most this many rows, so that float32 accumulation keeps its precision.
MAX_TILE_ROWS = 4096


def run_fused(
    components: Components,
    rows: DoubleWord,
    assigner: Assigner,
    *,
    needs_statistics: bool,
    needs_likelihood: bool,
) -> tuple[Array, Array]:
    """The centered kernel as one reduction, which reads the rows once and stores nothing.

    XLA cannot remove unused results of a reduction, so those that are not needed are left at zero.
    """

    def compute_terms(inputs: tuple[Assigner, list[Array], list[list[Array]]]) -> list[Array]:
        assigner, log_normalizers, whitened = inputs
        log_joint = [
            log_normalizer - functools.reduce(jnp.add, [value**2 for value in row]) / 2
            for log_normalizer, row in zip(log_normalizers, whitened, strict=True)
        ]
        responsibilities, log_density = assigner.assign_elementwise(log_joint)
        moments = map(
            _compute_moments, responsibilities, whitened, [components.is_dense] * len(whitened)
        )
        return [*itertools.chain(*moments)] * needs_statistics + [log_density] * needs_likelihood

    whitened = [list(columns) for columns in _whiten(components.transform, rows)]
    sums = sum_terms(compute_terms, (assigner, list(components.log_normalizers), whitened))
    num_sums = len(whitened) * count_features(len(whitened[0]), components.is_dense)
    sums = jnp.pad(sums, (0 if needs_statistics else num_sums, 0 if needs_likelihood else 1))
    return sums[:-1].reshape(len(whitened), -1), sums[-1]


def run_two_stage(
    components: Components, rows: DoubleWord, assigner: Assigner
) -> tuple[Array, Array]:
    """The centered kernel in two stages, which store only `(K, N)` arrays between them."""
    squares = (_whiten(components.transform, rows) ** 2).sum(1)
    log_joint = lax.optimization_barrier(components.log_normalizers[:, None] - squares / 2)
    responsibilities, log_densities = assigner.assign(log_joint)
    # Behind the barrier, XLA whitens the rows again instead of storing them for both stages.
    whitened = _whiten(lax.optimization_barrier(components.transform), rows)
    return sum_moments(responsibilities, whitened, components.is_dense), log_densities.sum()


def sum_moments(
    responsibilities: Float[Array, "components rows"],
    whitened: Float[Array, "components dim rows"],
    is_dense: bool,
) -> Float[Array, "components features"]:
    """Sum the features of each component's whitened rows, in one reduction."""
    inputs = responsibilities, list(whitened.swapaxes(0, 1))
    return sum_terms(lambda inputs: _compute_moments(inputs[0], inputs[1], is_dense), inputs)


def _compute_moments(responsibility: Array, row: list[Array], is_dense: bool) -> list[Array]:
    weighted = [responsibility, *(responsibility * value for value in row)]
    pairs = zip(*get_feature_indices(len(row), is_dense), strict=True)
    return [weighted[i] * row[j - 1] if j else weighted[i] for i, j in pairs]


def _whiten(transform: WhiteningTransform, rows: DoubleWord) -> Float[Array, "components dim rows"]:
    """`whiten_rows` with a short reduction for the matrix product, which fuses with its uses."""
    offsets = rows[None] - transform.locations[..., None]
    if linalg.is_diagonal(transform.whitening):
        return clip_whitened(transform.whitening * offsets)
    if offsets.shape[1] <= linalg.MAX_REDUCED_SIZE:
        return clip_whitened((transform.whitening[..., None] * offsets[:, None]).sum(2))
    # XLA does not fuse one long reduction into another, so the inner one is unrolled.
    columns = range(offsets.shape[1])
    terms = [
        transform.whitening[:, :, j, None]
        * (rows[j][None] - transform.locations[:, j, None])[:, None]
        for j in columns
    ]
    return clip_whitened(functools.reduce(jnp.add, terms))


def tile_features(features: Float[Array, "features rows"]) -> Float[Array, "features tiles tile"]:
    """Split the rows into aligned tiles for `run_product`, and pad the last one with zeros."""
    num_tiles, tile_size = compute_batch_sizes(features.shape[1], MAX_TILE_ROWS)
    tile_size = -(-tile_size // 128) * 128
    padding = (0, 0), (0, num_tiles * tile_size - features.shape[1])
    return jnp.pad(features, padding).reshape(len(features), num_tiles, tile_size)


def run_product(
    coefficients: Array, get_features: Callable[[], Array], assigner: Assigner
) -> tuple[Array, Array]:
    """The product kernel, on the result of `tile_features`."""
    features = get_features()
    num_rows, flat = len(assigner.weights), features.reshape(len(features), -1)
    assigner = jax.tree.map(lambda leaf: jnp.pad(leaf, (0, flat.shape[1] - num_rows)), assigner)

    def sum_features(row_weights: Array) -> Array:
        row_weights = row_weights.reshape(-1, *features.shape[1:])
        return _contract("ktn,ftn->tkf", row_weights, features).sum(0)

    if assigner.uniforms is None:
        # The log densities take an extra row, and the constant feature sums them.
        log_joint = _contract("kf,fn->kn", jnp.pad(coefficients, ((0, 1), (0, 0))), flat)
        sums = sum_features(assigner.assign_stacked(log_joint))
        return sums[:-1], sums[-1, 0]
    responsibilities, log_densities = assigner.assign(_contract("kf,fn->kn", coefficients, flat))
    if features.dtype != np.float32:
        return sum_features(responsibilities), log_densities.sum()
    # One-hot labels are exact in bfloat16, and three bfloat16 terms represent a float32 feature.
    operands = (
        responsibilities.astype(jnp.bfloat16).reshape(-1, *features.shape[1:]),
        _split_bfloat16(features),
    )
    sums = jnp.einsum("ktn,sftn->tksf", *operands, preferred_element_type=np.float32)
    # Without the barrier, each slice of the total would read all the partial sums again.
    return lax.optimization_barrier(sums.sum((0, 2))), log_densities.sum()


def _contract(subscripts: str, left: Array, right: Array) -> Array:
    """A product with the accuracy of the operands' dtype, on tensor cores where there are any."""
    contract = functools.partial(jnp.einsum, subscripts, precision="highest")
    # CUDA's compute capability is text such as "9.0". GPUs have bfloat16 from 8.0 on.
    major, _, _ = getattr(get_device(), "compute_capability", "").partition(".")
    if left.dtype != np.float32 or not major.isdigit() or int(major) < 8:
        return contract(left, right)
    contract_in_six_passes = functools.partial(
        contract, precision=lax.DotAlgorithmPreset.BF16_BF16_F32_X6
    )
    return lax.platform_dependent(left, right, cuda=contract_in_six_passes, default=contract)


def _split_bfloat16(values: Array) -> Array:
    terms = []
    for _ in range(3):
        terms.append(lax.reduce_precision(values, exponent_bits=8, mantissa_bits=7))
        values = values - terms[-1]
    return jnp.stack(terms).astype(jnp.bfloat16)
