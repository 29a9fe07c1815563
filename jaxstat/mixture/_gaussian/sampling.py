"""Random rows from a Gaussian mixture."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxstat._core.execution import Executor, map_items
from jaxstat._core.numerics import linalg
from jaxstat._core.numerics.batch_sizes import round_up_to_simd_width
from jaxstat._core.numerics.compiler_workarounds import call_without_fusion
from jaxstat._core.numerics.double_word import DoubleWord
from jaxstat._core.numerics.systematic_sampling import find_last_positive_index
from jaxstat._core.pytree import count_bytes
from jaxstat.mixture._gaussian.density import GaussianParameters


@functools.partial(jax.jit, static_argnames=("num_samples", "executor"))
def sample_rows(
    key: Array, model: GaussianParameters, num_samples: int, executor: Executor
) -> DoubleWord:
    """Return `(*batch, num_samples, D)` rows."""
    if model.log_weights.ndim > 1:
        keys = jax.random.split(key, len(model.log_weights))
        options = {"num_samples": num_samples, "executor": executor.divide(len(keys))}
        return jax.vmap(functools.partial(sample_rows, **options))(keys, model)

    label_key, noise_key = jax.random.split(key)
    uniforms = jax.random.uniform(label_key, (num_samples,), model.dtype)
    cumulative = lax.cummax(jnp.where(model.weights > 0, jnp.cumsum(model.weights), 0))
    labels = jnp.searchsorted(cumulative, uniforms * cumulative[-1], "right")
    labels = jnp.minimum(labels, find_last_positive_index(model.weights))
    num_values = num_samples * model.dim
    noise_shape = (round_up_to_simd_width(num_values),)
    noise = call_without_fusion(lambda: jax.random.normal(noise_key, noise_shape, model.dtype))

    factors = model.cholesky_factors
    num_factors, _, num_columns = factors.shape
    # One product with all factors can be faster than gathering a factor per row.
    uses_all_factors = num_factors < num_columns and num_columns > linalg.MAX_UNROLLED_SIZE

    def transform_noise(item: tuple[Array, Array]) -> DoubleWord:
        label, normals = item
        factor_index = label % num_factors
        if uses_all_factors:
            offsets = jnp.dot(factors, normals, precision="highest")[factor_index]
        else:
            offsets = linalg.matvec(factors[factor_index], normals)
        return model.locations[label] + offsets

    items = labels, noise[:num_values].reshape(num_samples, -1)
    item_bytes = 4 * count_bytes(factors[..., 0] if uses_all_factors else factors[0])
    return map_items(transform_noise, items, executor, item_bytes=item_bytes)
