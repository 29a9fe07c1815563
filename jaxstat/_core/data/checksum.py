"""A checksum of weighted observations, which tells whether two evidences are comparable."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from jaxstat._core.types import HostOrDeviceArray

# Sums of the same terms in another order differ by less than this fraction of the total weight.
TOLERANCE = 1e-5


@jax.jit
def compute_checksum(
    values: Float[Array, "columns rows"], weights: Float[HostOrDeviceArray, " rows"] | None = None
) -> Float[Array, " 3"]:
    """The weighted count of the values that are not NaN, and weighted sums of two hashes of them.

    It is additive over rows and ignores their order, and a weight of 2 equals a repeated row.
    """
    values = lax.stop_gradient(values).astype(np.float32)
    bits = lax.bitcast_convert_type(jnp.where(values == 0, 0, values), np.uint32)
    for multiplier in 0x9E3779B1, 0x85EBCA6B:
        bits = (bits ^ (bits >> 15)) * np.uint32(multiplier)
    counts = jnp.where(jnp.isnan(values), 0.0, 1.0 if weights is None else weights[None])
    hashes = [half.astype(counts.dtype) / 2**15 - 1 for half in (bits >> 16, bits & 0xFFFF)]
    return lax.stop_gradient(jnp.stack([counts.sum(), *((counts * h).sum() for h in hashes)]))


def is_same_checksum(first: HostOrDeviceArray, second: HostOrDeviceArray) -> bool:
    """Whether two concrete checksums are of the same observations, up to rounding."""
    first, second = np.asarray(first, np.float64), np.asarray(second, np.float64)
    return bool((np.abs(first - second) <= TOLERANCE * first[..., :1]).all())
