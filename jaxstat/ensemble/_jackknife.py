"""A bag's standard error, by the infinitesimal jackknife (Wager, Hastie and Efron, 2014).

The bag's variance is the fraction of its members' variance that is linear in their resample counts.
Pairs of distinct members estimate that fraction without bias, but with a standard error near
√(2N) / B, which for a typical bag exceeds the fraction itself. So each estimate is replaced by its
posterior mean, under an empirical Bayes prior from the same estimates at many probe rows.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from jaxstat._core.execution import map_items, map_rows
from jaxstat._core.numerics.batch_sizes import compute_batch_sizes
from jaxstat._core.numerics.double_word import DoubleWord
from jaxstat._core.numerics.systematic_sampling import sample_systematic_indices
from jaxstat._core.pytree import tree_concatenate
from jaxstat.ensemble._bag_members import BagMembers

MIN_MEMBERS = 10
MAX_PROBE_ROWS = 128
# The prior standard deviation of a row's log fraction about the mean of similar rows.
LOG_FRACTION_STD = 0.5
FRACTION_GRID = ((np.arange(128) + 0.5) / 128) ** 2


def select_probe_rows(rows: DoubleWord, weights: Array | None) -> DoubleWord:
    """Return evenly spaced rows of positive weight, `(D, P)`."""
    is_used, num_rows = None if weights is None else (weights > 0).astype(int), rows.high.shape[1]
    return rows[:, sample_systematic_indices(is_used, num_rows, min(MAX_PROBE_ROWS, num_rows))]


@jax.jit
@jax.default_matmul_precision("highest")
def compute_standard_error(
    members: BagMembers, rows: DoubleWord, variance_ratio: float | Array
) -> Float[Array, "outputs rows"]:
    """Return the standard error of the mean of the members' outputs.

    Args:
        variance_ratio: the scheme's variance of an estimate divided by that of its replicates.
    """
    num_members, gram = members.num_members, _compute_resample_gram(members)
    grid = jnp.asarray(FRACTION_GRID, gram.dtype)
    null_variance = 2 * (gram**2).sum() / (num_members * (num_members - 1)) / (num_members - 1) ** 2

    def estimate_fractions(standardized: Array) -> Array:
        products = jnp.tensordot(gram, standardized, 1) * standardized
        return products.sum(0) / ((num_members - 1) * (num_members - 2))

    def compute_log_likelihood(estimate: Array, effective_num_rows: Array | int) -> Array:
        # The last term accounts for the spacing of the grid.
        variance = (null_variance + 2 * grid / num_members) / effective_num_rows + (grid / 2**12)
        return -((estimate - grid) ** 2 / variance + jnp.log(variance)) / 2

    def estimate_prior(standardized: Array) -> Array:
        standardized = standardized.reshape(num_members, -1)
        num_varying = jnp.maximum((standardized != 0).any(0).sum(), 1)
        # Correlated rows, such as those of a linear model, have a lower effective number.
        correlations = standardized.T @ standardized / (num_members - 1)
        mean_square = (correlations**2).sum() / num_varying**2
        effective_num_rows = 1 / jnp.clip(mean_square - 1 / (num_members - 1), 1 / num_varying, 1)
        mean_fraction = estimate_fractions(standardized).sum() / num_varying
        mean_posterior = jax.nn.softmax(compute_log_likelihood(mean_fraction, effective_num_rows))
        z_scores = jnp.log(grid[None] / grid[:, None]) / LOG_FRACTION_STD
        kernel = jnp.exp(-(z_scores**2) / 2) / grid[None] ** 0.5
        return mean_posterior @ (kernel / kernel.sum(1, keepdims=True))

    # New rows have smaller fractions than training rows. Permuted columns simulate new rows.
    num_columns, num_probes = members.probe_rows.high.shape
    permutations = np.random.default_rng(0).permuted(
        np.tile(np.arange(num_probes), (num_columns, 1)), axis=1
    )
    permuted_rows = members.probe_rows[np.c_[:num_columns], permutations]
    probe_rows = tree_concatenate(members.probe_rows, permuted_rows, 1)
    probe_outputs, _ = _standardize_outputs(members.predict_members(probe_rows))
    training_prior = estimate_prior(probe_outputs[..., :num_probes])
    log_prior = jnp.log(training_prior + estimate_prior(probe_outputs[..., num_probes:]) + 1e-6)

    def compute_posterior_mean(estimate: Array) -> Array:
        return jax.nn.softmax(log_prior + compute_log_likelihood(estimate, 1)) @ grid

    def process_block(block: DoubleWord) -> Array:
        standardized, std = _standardize_outputs(members.predict_members(block))
        fractions = jax.vmap(jax.vmap(compute_posterior_mean))(estimate_fractions(standardized))
        # The second term is the Monte Carlo variance of a finite bag.
        return std * jnp.sqrt(variance_ratio * fractions + 1 / num_members)

    row_bytes = 16 * probe_outputs.shape[1] * max(num_members, len(grid))
    return map_rows(process_block, rows, members.executor, row_bytes=row_bytes)


def _compute_resample_gram(members: BagMembers) -> Float[Array, "members members"]:
    """Return the inner products of the members' standardized counts, with a zero diagonal.

    A scheme standardizes all rows at once, so each block of rows standardizes them again.
    """
    num_members, num_rows, executor = members.num_members, members.num_rows, members.executor
    max_block_size = max(executor.get_batch_size(4 * num_members), num_members)
    num_blocks, block_size = compute_batch_sizes(num_rows, max_block_size)

    def add_block(block_index: Array, gram: Array) -> Array:
        def get_block(member: Array) -> Array:
            padding = num_blocks * block_size - num_rows
            scores = jnp.pad(members.standardize_counts(member), (0, padding))
            return lax.dynamic_slice_in_dim(scores, block_index * block_size, block_size)

        scores = map_items(get_block, num_members, executor, description="resamples")
        return gram + scores @ scores.T

    gram = lax.fori_loop(0, num_blocks, add_block, jnp.zeros((num_members, num_members)))
    return jnp.fill_diagonal(gram, 0, inplace=False)


def _standardize_outputs(
    outputs: Float[Array, "members *shape"],
) -> tuple[Float[Array, "members *shape"], Float[Array, "*shape"]]:
    """Return the z-scores of the outputs across the members, and their standard deviation."""
    differences = outputs - outputs[:1]
    scale = jnp.abs(differences).max(0)
    differences /= jnp.where(scale > 0, scale, 1)[None]
    std = differences.std(0, ddof=1)
    z_scores = (differences - differences.mean(0)[None]) / jnp.where(scale > 0, std, 1)[None]
    return z_scores, scale * std
