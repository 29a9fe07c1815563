"""Per-row prediction losses, with unbiased tie-breaking between classes."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from jaxstat._core.numerics.double_word import DoubleWord
from jaxstat._core.numerics.sorting import compute_sort_keys
from jaxstat._core.types import HostOrDeviceArray


def compute_losses(
    outputs: Float[Array, "outputs rows"],
    targets: Float[Array, "outputs rows"],
    rows: DoubleWord,
    classifies: bool,
) -> Float[Array, " rows"]:
    """Return each row's squared error, averaged over the responses, or its zero-one loss."""
    if not classifies:
        return ((outputs - targets) ** 2).mean(0)
    predicted_class = break_ties(outputs, rows).argmax(0, keepdims=True)
    return 1 - jnp.take_along_axis(targets, predicted_class, 0)[0]


def break_ties(
    probabilities: Float[Array, "classes rows"], rows: DoubleWord
) -> Float[Array, "classes rows"]:
    """Increase one of the classes that tie for the maximum by one ulp, so `argmax` is unbiased.

    The class is selected by a hash of the row, so it is the same on any device and in any batch.
    """
    values = lax.stop_gradient(probabilities)
    maximum, eps = values.max(0, keepdims=True), jnp.finfo(values.dtype).eps
    is_tied = values >= maximum * (1 - 8 * eps)
    bits = compute_sort_keys(lax.stop_gradient(rows.high).astype(np.float32)).astype(np.uint32)
    column_hashes = _hash_uint32(np.c_[1 : len(bits) + 1].astype(np.uint32))
    row_hashes = _hash_uint32(_hash_uint32(bits + column_hashes).sum(0, dtype=np.uint32))
    num_tied = is_tied.sum(0)
    rank = lax.mulhi(row_hashes, num_tied.astype(np.uint32)).astype(int)
    is_selected = is_tied & (jnp.cumsum(is_tied, 0) == rank[None] + 1) & (num_tied > 1)[None]
    return probabilities + jnp.where(is_selected, maximum * (1 + eps) - values, 0)


def _hash_uint32(words: HostOrDeviceArray) -> HostOrDeviceArray:
    for _ in range(3):
        words = (words ^ words >> 15) * np.uint32(0x9E3779B1)
    return words
