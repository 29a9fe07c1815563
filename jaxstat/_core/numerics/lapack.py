"""Matrix factorizations that are safe under `vmap` on a CPU.

jaxlib divides a batched LAPACK call among XLA's thread pool, and blocks a thread of that same pool
until it is done. As many concurrent calls as there are threads therefore deadlock, so on a CPU the
matrices are factorized sequentially. Call these functions on single matrices, under `vmap`.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import jax.scipy.linalg
from jax import lax
from jaxtyping import PyTree

from jaxstat._core.numerics.compiler_workarounds import attach_jvp

BLOCK_VALUES = 2**13


def _make_sequential_on_cpu(function: Callable) -> Callable:
    def call(*arrays: PyTree, **options: PyTree) -> PyTree:
        unbatched_function = functools.partial(function, **options)

        def dispatch(*arrays: PyTree) -> PyTree:
            sequential = jax.custom_batching.sequential_vmap(
                lambda *parts: unbatched_function(*parts)
            )
            return lax.platform_dependent(*arrays, cpu=sequential, default=unbatched_function)

        return attach_jvp(unbatched_function, dispatch)(*arrays)

    return call


cholesky = _make_sequential_on_cpu(jnp.linalg.cholesky)
eigh = _make_sequential_on_cpu(jnp.linalg.eigh)
inv = _make_sequential_on_cpu(jnp.linalg.inv)
qr = _make_sequential_on_cpu(jnp.linalg.qr)
slogdet = _make_sequential_on_cpu(jnp.linalg.slogdet)
solve_triangular = _make_sequential_on_cpu(jax.scipy.linalg.solve_triangular)
svd = _make_sequential_on_cpu(jnp.linalg.svd)


def compute_qr_factor(matrix: jax.Array) -> jax.Array:
    """Return the R of a QR factorization. A tall matrix is reduced in cache-sized blocks."""
    num_rows, width = matrix.shape
    if num_rows > 4 * (block_size := max(BLOCK_VALUES // width, 8 * width)):
        blocks = jnp.pad(matrix, ((0, -num_rows % block_size), (0, 0))).reshape(
            -1, block_size, width
        )
        matrix = jax.vmap(functools.partial(qr, mode="r"))(blocks).reshape(-1, width)
    return qr(matrix, mode="r")
