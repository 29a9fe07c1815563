"""Batches of small triangular and symmetric matrices.

A matrix is `(..., D, D)`; a diagonal one is the column `(..., D, 1)`, and a multiple of the
identity `(..., 1, 1)`. Covariances are stored as lower Cholesky factors, which keeps
ill-conditioned ones accurate in float32 and halves the range of exponents.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxstat._core.numerics import lapack
from jaxstat._core.numerics.double_word import RESOLUTION
from jaxstat._core.tracing import get_device, get_float_dtype, is_concrete
from jaxstat._core.types import HostOrDeviceArray
from jaxstat._core.validation.arrays import check_values

# Up to this size the algebra is unrolled, so that it fuses instead of calling a library.
MAX_UNROLLED_SIZE = 4
# Up to this size, a GPU is faster with elementwise kernels than with its batched libraries.
MAX_REDUCED_SIZE = 12
# A pivot at its floor may come out of a square root and a square this fraction of itself.
PIVOT_TOLERANCE = 0.999
# Whitened distances are clipped here, so that their squares and the sums of those stay finite.
MAX_WHITENED_DISTANCE = 1e15


def dot(a: Array, b: Array) -> Array:
    """A matrix product at full precision; a GPU would otherwise round to TF32."""
    a, b = align_ranks(a, b)
    if a.shape[-1] <= MAX_UNROLLED_SIZE:
        terms = [a[..., :, j, None] * b[..., None, j, :] for j in range(a.shape[-1])]
        return sum(terms[1:], terms[0])
    if _prefers_elementwise(max(*a.shape[-2:], b.shape[-1])):
        return (a[..., None] * b[..., None, :, :]).sum(-2)
    return jnp.matmul(a, b, precision="highest")


def _prefers_elementwise(size: int) -> bool:
    """Whether to use the GPU's implementations for small matrices. They are correct on any device.

    `lax.platform_dependent` would trace both, at hundreds of call sites in each program.
    """
    return size <= MAX_REDUCED_SIZE and get_device().platform != "cpu"


def log_normalize(log_masses: Array) -> Array:
    """`log_softmax` of a vector. Unrolled, a GPU fuses a short one with its neighbors."""
    if not _prefers_elementwise(len(log_masses)):
        return jax.nn.log_softmax(log_masses)
    shifted = log_masses - lax.stop_gradient(functools.reduce(jnp.maximum, log_masses))
    return shifted - jnp.log(functools.reduce(jnp.add, jnp.exp(shifted)))


def align_ranks(*arrays: ArrayLike) -> list[Array]:
    """Give arrays one rank by adding leading axes."""
    rank = max(jnp.ndim(array) for array in arrays)
    return [lax.broadcast_to_rank(array, rank) for array in arrays]


def is_diagonal(matrix: Array) -> bool:
    """Whether only the diagonal is stored."""
    return matrix.shape[-1] == 1


def multiply(matrix: Array, columns: Array) -> Array:
    """`matrix @ columns`, where `columns` may be a matrix stored in the same way."""
    return (
        jnp.multiply(*align_ranks(matrix, columns)) if is_diagonal(matrix) else dot(matrix, columns)
    )


def matvec(matrix: Array, vector: Array) -> Array:
    """`matrix @ vector`."""
    return multiply(matrix, vector[..., None])[..., 0]


def outer(a: Array, b: Array, like: Array) -> Array:
    """`a bᵀ`, stored as `like` is."""
    return (a * b)[..., None] if is_diagonal(like) else a[..., :, None] * b[..., None, :]


def compute_gram_matrix(factor: Array) -> Array:
    """`factor @ factorᵀ`."""
    return multiply(factor, factor if is_diagonal(factor) else factor.mT)


def get_diagonal_mask(matrix: Array) -> Array:
    """A mask of the stored entries that lie on the diagonal."""
    rows, columns = matrix.shape[-2:]
    mask = np.ones((rows, 1), bool) if is_diagonal(matrix) else np.eye(columns, dtype=bool)
    return lax.broadcast_to_rank(mask, matrix.ndim)


def diagonal(matrix: Array) -> Array:
    """The stored diagonal, `(..., D)` or `(..., 1)`."""
    if is_diagonal(matrix):
        return matrix[..., 0]
    if _prefers_elementwise(matrix.shape[-1]):
        # Unlike the gather in `jnp.diagonal`, this fuses with the matrix's producer.
        masked = jnp.where(jnp.equal(*_get_indices(matrix)), matrix, 0)
        needs_reduction = matrix.shape[-1] > MAX_UNROLLED_SIZE
        return (
            masked.sum(-1)
            if needs_reduction
            else functools.reduce(jnp.add, jnp.unstack(masked, axis=-1))
        )
    return jnp.diagonal(matrix, 0, -2, -1)


def to_dense(matrix: Array, dim: int) -> Array:
    """Return `matrix` as `(..., D, D)`."""
    if not is_diagonal(matrix):
        return matrix
    return jnp.where(lax.broadcast_to_rank(np.eye(dim, dtype=bool), matrix.ndim), matrix, 0)


def log_determinant(factor: Array, dim: int) -> Array:
    """The log determinant of a triangular matrix."""
    return jnp.log(diagonal(factor)).sum(-1) * (dim // factor.shape[-2])


def compute_marginal_std(factor: Array) -> Array:
    """Each column's standard deviation under `factor @ factorᵀ`, without squaring the units."""
    if is_diagonal(factor):
        return factor[..., 0]
    unit = lax.stop_gradient(diagonal(factor))
    return unit * jnp.linalg.norm(factor / unit[..., None], axis=-1)


def cholesky(matrix: Array, floor: Array) -> Array:
    """The lower factor, with every pivot raised to at least `floor`, so it never fails.

    A pivot is a column's variance given the columns before it.
    """
    if is_diagonal(matrix):
        return jnp.sqrt(jnp.maximum(jnp.abs(matrix), floor[..., None]))
    factorize = factorize_unrolled if _prefers_elementwise(matrix.shape[-1]) else _factorize_in_loop
    return factorize(matrix, floor)


def try_cholesky(matrix: Array, floor: Array) -> Array:
    """`cholesky` by one library call on a GPU, or NaN if a pivot is below `floor`."""
    if is_diagonal(matrix):
        return cholesky(matrix, floor)
    # A constant column has no covariances, so raising its variance is all that it needs.
    matrix = jnp.where(get_diagonal_mask(matrix), jnp.maximum(matrix, floor[..., None]), matrix)
    factorize = functools.partial(lapack.cholesky, symmetrize_input=False)
    factor = jnp.vectorize(factorize, signature="(d,d)->(d,d)")(matrix)
    return jnp.where((diagonal(factor) ** 2 >= PIVOT_TOLERANCE * floor)[..., None], factor, jnp.nan)


def factorize_unrolled(matrix: Array, floor: Array) -> Array:
    """`cholesky` as one elementwise update of the whole matrix for each column."""
    dim = matrix.shape[-1]
    rows, columns = _get_indices(matrix)
    for j in range(dim - 1):
        row, column = matrix[..., j, None, :], matrix[..., :, j, None]
        pivot = jnp.maximum(jnp.abs(row[..., j, None]), floor[..., j, None, None])
        matrix = jnp.where((rows > j) & (columns > j), matrix - column * (row / pivot), matrix)
    sqrt_pivots = jnp.sqrt(jnp.maximum(jnp.abs(diagonal(matrix)), floor))[..., None, :]
    return jnp.where(
        rows > columns, matrix / sqrt_pivots, jnp.where(rows == columns, sqrt_pivots, 0)
    )


def _factorize_in_loop(matrix: Array, floor: Array) -> Array:
    dim = matrix.shape[-1]
    index = lax.broadcast_to_rank(jnp.arange(dim), matrix.ndim - 1)

    def eliminate(residual: Array, j: Array) -> tuple[Array, Array]:
        column = residual[..., j, :]
        sqrt_pivot = jnp.sqrt(jnp.maximum(jnp.abs(column[..., j]), floor[..., j]))[..., None]
        column = jnp.where(index > j, column / sqrt_pivot, jnp.where(index == j, sqrt_pivot, 0))
        return residual - outer(column, column, residual), column

    _, columns = lax.scan(eliminate, matrix, jnp.arange(dim))
    return jnp.moveaxis(columns, 0, -1)


def inverse(factor: Array) -> Array:
    """The inverse of a lower triangular matrix."""
    if is_diagonal(factor):
        return 1 / factor
    dim = factor.shape[-1]
    if _prefers_elementwise(dim):
        return invert_by_blocks(factor)
    identity = jnp.broadcast_to(jnp.eye(dim, dtype=factor.dtype), factor.shape)
    if dim > MAX_UNROLLED_SIZE:
        solve = functools.partial(lax.linalg.triangular_solve, left_side=True, lower=True)
        # A CPU's batched LAPACK calls can deadlock, as the lapack module explains.
        return lax.platform_dependent(factor, identity, cpu=_solve_by_substitution, default=solve)
    rows: list[Array] = []
    for i in range(dim):
        partial_sum = sum(factor[..., i, j, None] * row for j, row in enumerate(rows))
        rows.append((identity[..., i, :] - partial_sum) / factor[..., i, i, None])
    return jnp.stack(rows, -2)


def invert_by_blocks(factor: Array) -> Array:
    """`inverse` in log₂ D rounds, each of which inverts diagonal blocks of twice the size."""
    dim = factor.shape[-1]
    rows, columns = _get_indices(factor)
    reciprocals = 1 / diagonal(factor)
    result = jnp.where(rows == columns, reciprocals[..., None], 0)
    for size in (2**level for level in range((dim - 1).bit_length())):
        is_coupling = (rows // size % 2 == 1) & (rows // size == columns // size + 1)
        coupling = jnp.where(is_coupling, factor, 0)
        if size == 1:
            result -= reciprocals[..., None] * coupling * reciprocals[..., None, :]
        else:
            result -= dot(dot(result, coupling), result)
    return result


def _get_indices(matrix: Array) -> tuple[Array, Array]:
    """Return the row and the column of each entry."""
    iota = functools.partial(lax.broadcasted_iota, np.int32, matrix.shape)
    return iota(matrix.ndim - 2), iota(matrix.ndim - 1)


def _solve_by_substitution(factor: Array, target: Array) -> Array:
    """Solve a lower triangular system by forward substitution."""

    def eliminate(residual: Array, j: Array) -> tuple[Array, Array]:
        row = residual[..., j, :] / factor[..., j, j, None]
        return residual - factor[..., :, j, None] * row[..., None, :], row

    return jnp.moveaxis(lax.scan(eliminate, target, jnp.arange(factor.shape[-1]))[1], 0, -2)


def validate_symmetric(name: str, matrix: HostOrDeviceArray) -> np.ndarray:
    """Return finite, symmetric matrices in float64."""
    matrix = np.asarray(matrix, np.float64)
    check_values(name, matrix, np.isfinite, "finite")
    scale = np.sqrt(np.abs(np.diagonal(matrix, 0, -2, -1)))
    tolerance = 0.01 * scale[..., :, None] * scale[..., None, :]
    check_values(
        name, matrix, lambda m: np.abs(m - m.mT) <= tolerance, "equal to its transposed entry"
    )
    return (matrix + matrix.mT) / 2


def validate_and_factorize(name: str, matrix: HostOrDeviceArray) -> Array:
    """Return the Cholesky factors of a user's matrices, computed in float64 if concrete."""
    if not is_concrete(matrix):
        return jnp.vectorize(lapack.cholesky, signature="(d,d)->(d,d)")(
            matrix.astype(get_float_dtype())
        )
    matrix = validate_symmetric(name, matrix)
    try:
        factor = np.linalg.cholesky(matrix)
    except np.linalg.LinAlgError:
        smallest = np.linalg.eigvalsh(matrix)[..., 0]
        index = [int(i) for i in np.unravel_index(smallest.argmin(), smallest.shape)]
        raise ValueError(
            f"{name}{index or ''} must be positive definite, but has the eigenvalue "
            f"{smallest.min():.3g}."
        ) from None
    return jax.device_put(factor.astype(get_float_dtype()))


def export_covariance(factor: Array) -> HostOrDeviceArray:
    """Return `factor @ factorᵀ` for users: in float64 if float32 would lose a direction."""
    value, is_resolved = _compute_covariance(factor)
    if is_concrete(is_resolved) and not is_resolved:
        factor_float64 = np.asarray(factor, np.float64)
        return factor_float64 @ factor_float64.mT
    return value


def export_variances(stds: HostOrDeviceArray) -> HostOrDeviceArray:
    """Return the squares of `stds` for users, as `export_covariance` does."""
    return export_covariance(jnp.asarray(stds)[..., None, None])[..., 0, 0]


@jax.jit
def _compute_covariance(factor: Array) -> tuple[Array, Array]:
    value, limits = compute_gram_matrix(factor), jnp.finfo(factor.dtype)
    pivots = diagonal(factor) ** 2
    is_unresolved = (limits.eps * diagonal(value) > RESOLUTION * pivots) | jnp.isinf(
        diagonal(value)
    )
    is_unresolved |= pivots < limits.tiny / limits.eps
    is_unresolved &= (diagonal(factor) != 0) & jnp.isfinite(diagonal(factor))
    return value, ~is_unresolved.any() | (factor.dtype == jnp.float64)
