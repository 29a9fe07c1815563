"""Loop-free random variates, without input checks. `jaxstat.random` is the public interface."""

import functools
import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import digamma
from jax.typing import DTypeLike
from jaxtyping import Float, Int, UInt32

from jaxstat._core.numerics import linalg, philox
from jaxstat._core.numerics.batch_sizes import compute_batch_sizes, round_up_to_simd_width
from jaxstat._core.numerics.compiler_workarounds import call_without_fusion

# A proposal is rejected at most 4.83% of the time, so all seven are once in 1.6 billion.
NUM_GAMMA_PROPOSALS = 7
# A CPU samples this many draws per block, so that their proposals stay in its cache.
GAMMA_BLOCK_SIZE = 4096
# Up to this many categories, cumulative sums are fastest as a triangular matrix product.
MAX_MATMUL_CATEGORIES = 64


@jax.custom_jvp
def gamma(key: Array, a: Float[Array, "*shape"]) -> tuple[Array, Array]:
    """A Gamma(a, 1) draw and its logarithm, by Marsaglia and Tsang (2000)."""
    if philox.is_philox(key):
        return _sample_gamma_block(key, a)
    num_blocks, block_size = compute_batch_sizes(max(a.size, 1), GAMMA_BLOCK_SIZE)
    padding = num_blocks * round_up_to_simd_width(block_size) - a.size
    blocks = jnp.pad(a.ravel(), (0, padding), constant_values=1).reshape(num_blocks, -1)
    if num_blocks == 1:
        parts = _sample_gamma_block(key, blocks[0])
    else:
        parts = lax.platform_dependent(
            jax.random.split(key, num_blocks),
            blocks,
            cpu=lambda *items: lax.map(
                lambda item: _sample_gamma_block(item[0], item[1], is_blocked=True), items
            ),
            default=jax.vmap(_sample_gamma_block),
        )
    value, log_value = (part.ravel()[: a.size].reshape(a.shape) for part in parts)
    return value, log_value


def _sample_gamma_block(key: Array, a: Array, is_blocked: bool = False) -> tuple[Array, Array]:
    sample_noise = functools.partial(
        jax.random.uniform, dtype=a.dtype, minval=jnp.finfo(a.dtype).epsneg - 1, maxval=1
    )
    d = jnp.where(a < 1, a + 1, a) - 1 / 3
    noise: Array | list[Array]
    rejection: Array | tuple[Array, ...]
    t: Array | tuple[Array, ...]
    if philox.is_philox(key):  # With an array for each proposal, a GPU runs one kernel for all.
        noise = [
            sample_noise(jax.random.fold_in(key, i), a.shape)
            for i in range(NUM_GAMMA_PROPOSALS + 2)
        ]
        rejection, t = zip(*(_propose_gamma(values, d) for values in noise[2:]), strict=True)
    else:
        noise = sample_noise(key, (NUM_GAMMA_PROPOSALS + 2, *a.shape))
        rejection, t = _propose_gamma(noise[2:], d[None])
    if (
        is_blocked
    ):  # Fused with what follows, this takes ten times as long if one result goes unused.
        rejection, t = call_without_fusion(lambda *arrays: arrays, rejection, t)
    # One uniform serves all proposals: the first i are rejected with the product of their
    # rejection probabilities.
    uniform, accepted = (noise[0] + 1) / 2, t[0]
    for i, rejection_probability in enumerate(itertools.accumulate(rejection[:-1], jnp.multiply)):
        accepted = jnp.where(uniform < rejection_probability, t[i + 1], accepted)
    # Gamma(a) is Gamma(a + 1) U^(1/a), which underflows for small a unless kept as a logarithm.
    log_factor = jnp.where(a < 1, jnp.log((noise[1] + 1) / 2) / a, 0)
    series = d + d * accepted * (3 + accepted * (3 + accepted))
    value = jnp.where(jnp.abs(accepted) < 0.1, series, d * (1 + accepted) ** 3)
    return value * jnp.exp(log_factor), jnp.log(value) + log_factor


def _propose_gamma(noise: Array, d: Array) -> tuple[Array, Array]:
    """Map uniforms on (-1, 1) to the rejection probability and the t of proposals d(1 + t)³."""
    t = lax.erf_inv(noise) * jnp.sqrt(2 / (9 * d))
    is_in_support = t > -1
    t = jnp.where(is_in_support, t, 0)
    # The textbook acceptance ratio, with the terms that cancel at large shapes taken out.
    series = -(t**4) * (1 / 4 - t * (1 / 5 - t * (1 / 6 - t / 7)))
    excess = jnp.where(jnp.abs(t) < 0.01, series, jnp.log1p(t) - t * (1 - t * (1 / 2 - t / 3)))
    return jnp.where(is_in_support, -jnp.expm1(3 * d * excess), 1), t


@gamma.defjvp
def _gamma_jvp(primals: tuple[Array, Array], tangents: tuple) -> tuple[tuple, tuple]:
    """Implicit reparameterization: differentiating the accepted proposal would be biased."""
    a = primals[1]
    value, log_value = gamma(*primals)
    clipped = jnp.maximum(value, 1e-15)
    slope = jnp.where(
        value < clipped,
        (digamma(a + 1) - log_value) / a,
        lax.random_gamma_grad(a, clipped) / clipped,
    )
    return (value, log_value), (value * slope * tangents[1], slope * tangents[1])


def to_threefry_key(key: Array) -> Array:
    """A Threefry key determined by `key`. The draws of an RBG key depend on the `vmap` batch."""
    if jax.random.key_impl(key) == "threefry2x32":
        return key
    zero = jax.random.key(0, impl="threefry2x32")
    return functools.reduce(jax.random.fold_in, jax.random.key_data(key), zero)


def sample_uint32(key: Array, num_draws: int) -> UInt32[Array, " num_draws"]:
    """Return random words with half the hashing of `jax.random.bits`, which XORs pairs of words."""
    if jax.random.key_impl(key) != "threefry2x32":  # Other keys are not random bits throughout.
        return jax.random.bits(key, (num_draws,), np.uint32)
    return jax.random.key_data(jax.random.split(key, -(-num_draws // 2))).T.ravel()[:num_draws]


def sample_uniform(key: Array, num_draws: int, dtype: DTypeLike) -> Float[Array, " num_draws"]:
    """Uniforms on a grid of 2²³ points."""
    return (sample_uint32(key, num_draws) >> 9).astype(np.int32).astype(dtype) * 2.0**-23


def sample_integers(
    key: Array, num_draws: int, bound: int | np.ndarray | np.integer | Array
) -> Int[Array, " num_draws"]:
    """Uniform integers under a bound, or one bound each, from at most one word per draw.

    The draws are the first digits, in base `bound`, of 64-bit fractions. One word alone would
    favor some values by `bound / 2³²`, so all the fractions share one more word as their low half.
    """
    digits = max(int(28 / np.log2(max(bound, 2))), 1) if isinstance(bound, int) else 1
    width = -(-num_draws // digits)
    bits = sample_uint32(key, 2 * round_up_to_simd_width(width // 2 + 1))
    bounds = jnp.broadcast_to(jnp.asarray(bound).astype(np.uint32), (digits, width))
    powers = np.c_[[bound**j for j in range(digits)] if digits > 1 else [1]].astype(np.uint32)

    def scale(bits: Array) -> Array:
        shared = jnp.broadcast_to(bits[-1], powers.shape)
        high = bits[None, :width] * powers + lax.mulhi(shared, powers)
        low = jnp.broadcast_to(shared * powers, high.shape)
        carry = high * bounds > ~lax.mulhi(low, bounds)
        return (lax.mulhi(high, bounds) + carry).astype(np.int32)

    return call_without_fusion(scale, bits).ravel()[:num_draws]


def sample_binomial_half(key: Array, trials: Int[Array, " num_draws"]) -> Int[Array, " num_draws"]:
    """Sample Binomial(`trials`, 1/2) for each entry, by counting random bits."""
    num_draws = len(trials)

    def add_word(index: Array, total: Array) -> Array:
        num_bits = jnp.clip(trials - 32 * index, 0, 32).astype(np.uint32)
        bits = sample_uint32(jax.random.fold_in(key, index), num_draws) >> (32 - num_bits)
        return total + lax.population_count(bits).astype(total.dtype)

    return lax.fori_loop(0, (trials.max() + 31) // 32, add_word, jnp.zeros_like(trials))


def sample_categorical_unrolled(masses: Sequence[Array], uniform: Array) -> Int[Array, "..."]:
    """`sample_categorical` from a list of one array per category, by elementwise operations."""
    *bounds, total = itertools.accumulate(masses)
    is_beyond = [uniform * total >= bound for bound in bounds]
    return functools.reduce(jnp.add, is_beyond, jnp.zeros(uniform.shape, int))


def sample_categorical(
    masses: Float[Array, "categories *shape"], uniform: Array
) -> Int[Array, "..."]:
    """Invert the cumulative masses. It takes one uniform per draw, where Gumbel noise takes K."""
    num_categories = len(masses)
    if num_categories <= MAX_MATMUL_CATEGORIES:
        cumulative = jnp.tensordot(
            np.tri(num_categories, dtype=masses.dtype), masses, 1, precision="highest"
        )
    else:
        cumulative = lax.associative_scan(jnp.add, masses)
    return ((uniform * cumulative[-1])[None] >= cumulative[:-1]).sum(0)


def multinomial(
    key: Array,
    trials: Float[Array, " rows"],
    masses: Float[Array, "categories rows"],
    max_trials: int | None = None,
) -> Float[Array, "categories rows"]:
    """Split each row's trials among the categories, in time logarithmic in their number.

    `jax.random.multinomial` loses its acceptance test to float32 rounding at a million trials.
    `max_trials`, an upper bound on `trials`, gives the loop a constant bound.
    """
    tail_masses = lax.cumsum(masses, reverse=True)
    probabilities = jnp.where(tail_masses > 0, masses / tail_masses, 1)

    def sample_category(remaining: Array, item: tuple[Array, Array]) -> tuple[Array, Array]:
        counts = _sample_binomial(item[0], remaining, item[1], max_trials)
        return remaining - counts, counts

    remaining, counts = lax.scan(
        sample_category, trials, (jax.random.split(key, len(masses) - 1), probabilities[:-1])
    )
    return jnp.concatenate([counts, remaining[None]])


def _sample_binomial(
    key: Array, trials: Array, probability: Array, max_trials: int | None
) -> Array:
    """Sample the median of the trials' uniforms, which decides half of them, and repeat."""

    def halve(index: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        successes, remaining, probability = state
        num_below = jnp.floor(remaining / 2)
        shapes = jnp.stack([num_below + 1, jnp.maximum(remaining - num_below, 1)])
        low, high = gamma(jax.random.fold_in(key, index), shapes)[0]
        median = low / (low + high)
        is_success = (remaining > 0) & ((median < probability) | (probability >= 1))
        return (
            successes + jnp.where(is_success, num_below + 1, 0),
            jnp.where(is_success, remaining - num_below - 1, num_below),
            jnp.where(
                is_success,
                jnp.where(probability >= 1, 1, (probability - median) / (1 - median)),
                probability / median,
            ),
        )

    num_rounds = jnp.frexp(trials.max())[1] if max_trials is None else max_trials.bit_length()
    return lax.fori_loop(0, num_rounds, halve, (jnp.zeros_like(trials), trials, probability))[0]


def compute_bartlett_shapes(dof: Array, scale_cholesky: Array) -> Array:
    """Return the gamma shapes of an inverse-Wishart draw, or of inverse-gamma draws if diagonal."""
    dim = scale_cholesky.shape[-2]
    dof_offsets = np.zeros(dim) if linalg.is_diagonal(scale_cholesky) else np.arange(dim)[::-1]
    return (
        jnp.subtract(*linalg.align_ranks(dof[..., None], dof_offsets.astype(scale_cholesky.dtype)))
        / 2
    )


def build_inverse_wishart_factor(scale_cholesky: Array, log_gammas: Array, normals: Array) -> Array:
    """Return the Cholesky factor of an inverse-Wishart draw, given that of its scale, L.

    With the degrees of freedom increasing down the diagonal of Bartlett's triangle B, it is BᵀB
    that is Wishart, so `L @ inverse(B)` is lower triangular and needs no further factorization.
    """
    # Vague priors draw variances beyond the range of the floats.
    smallest = np.log(jnp.finfo(scale_cholesky.dtype).tiny) / 2
    chi = jnp.exp((jnp.maximum(log_gammas, smallest) + float(np.log(2))) / 2)[..., None]
    if linalg.is_diagonal(scale_cholesky):
        return scale_cholesky / chi
    triangle = jnp.where(linalg.get_diagonal_mask(normals), chi, jnp.tril(normals))
    return linalg.multiply(scale_cholesky, linalg.inverse(triangle))
