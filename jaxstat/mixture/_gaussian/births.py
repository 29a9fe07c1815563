"""Propose new components where the rows are denser than a fitted mixture predicts.

Rows are counted in the cells of a lattice in their component's whitened coordinates, at several
cell widths. A hash table keeps the cost linear in the rows for any number of columns.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Int, UInt32

from jaxstat._core.numerics import linalg
from jaxstat.mixture._data.dataset import Dataset
from jaxstat.mixture._gaussian.density import evaluate_components
from jaxstat.mixture._gaussian.distribution import GaussianMixture, construct_mixture
from jaxstat.mixture._gaussian.submodels import find_redundant_columns
from jaxstat.mixture._model.capabilities import Births
from jaxstat.mixture._model.constraints import ModelConstraints
from jaxstat.mixture._model.initialization import get_complete_row_weights

# In standard deviations of a row's most probable component.
CELL_WIDTHS = 2 ** (-1.5 * np.arange(8))
# Fewer rows in a cell may be duplicates.
MIN_CELL_ROWS = 5


def propose_births(
    model: GaussianMixture, dataset: Dataset, constraints: ModelConstraints
) -> Births:
    """Propose a component in the cell of each width whose count is the most significant."""
    weights, factors = get_complete_row_weights(dataset), model.cholesky_factors
    log_joint, whitened = evaluate_components(model, dataset.rows)
    labels = log_joint.argmax(0)
    is_free = ~find_redundant_columns(model, dataset, constraints)
    points = jnp.take_along_axis(whitened, labels[None, None], 0)[0]
    points = jnp.where(is_free[:, None], jnp.clip(points, -1e4, 1e4), 0)
    log_intensities = jax.nn.logsumexp(log_joint, 0) + jnp.log(weights.sum())
    pivots = jnp.broadcast_to(linalg.diagonal(factors), model.locations.high.shape)
    # In a rounded column, the rows of even the narrowest cell represent one grid step.
    grid_steps = 0 if dataset.grid_step is None else dataset.grid_step
    resolutions = jnp.maximum(math.sqrt(12) * dataset.min_std, grid_steps)
    multipliers = np.random.default_rng(0).integers(2**32, size=model.dim + 1, dtype=np.uint32) | 1

    def find_best_cell(width: Array) -> tuple[Array, Array, Array]:
        """Return a row in the best cell, its log-likelihood ratio, and its excess weight."""
        # The offset puts a component's mean inside a cell, not on a corner of 2ᴰ cells.
        cells = jnp.floor(points / width + 0.5).astype(np.int32).astype(np.uint32)
        hashes = jnp.sum(multipliers[1:, None] * cells, 0, np.uint32)
        representatives = _find_representatives(hashes + multipliers[0] * labels.astype(np.uint32))
        side_lengths = jnp.where(
            is_free[None], width * pivots + resolutions[None], math.sqrt(2 * math.pi) * pivots
        )
        log_rates = log_intensities + jnp.log(side_lengths).sum(1)[labels]
        rates = jnp.exp(jnp.clip(log_rates, -60, 60))
        counts, rate_sums = (
            jnp.zeros_like(weights).at[representatives].add(values, mode="drop")
            for values in (weights, weights * rates)
        )
        # The representative selects the cell, so only the other rows are evidence.
        observed, expected = counts - weights, rate_sums / counts
        excess = observed - expected
        has_excess = (excess > 0) & (observed >= MIN_CELL_ROWS - 1)
        gains = jnp.where(has_excess, observed * jnp.log(observed / expected) - excess, 0)
        row = gains.argmax()
        return row, gains[row], jnp.fmax(excess[row], MIN_CELL_ROWS) / jnp.maximum(weights.sum(), 1)

    widths = jnp.asarray(CELL_WIDTHS, model.dtype)
    rows, gains, fractions = lax.map(find_best_cell, widths)  # One hash table at a time.
    gains, order = lax.top_k(gains, len(gains))
    rows = rows[order]
    components = construct_mixture(
        jnp.log(jnp.minimum(fractions[order], 0.5)),
        jax.tree.map(jnp.transpose, dataset.rows[:, rows]).with_low_part(),
        (widths[order] / 2)[:, None, None] * factors[labels[rows] % len(factors)],
        model.covariance,
    )
    return Births(components, gains)


def _find_representatives(hashes: UInt32[Array, " rows"]) -> Int[Array, " rows"]:
    """Return for each row the last row with its hash, or `len(hashes)` after a bucket collision."""
    num_rows = len(hashes)
    num_bits = num_rows.bit_length() + 1
    mixed_hashes = (hashes ^ (hashes >> 15)) * np.uint32(2_654_435_761)
    buckets = (mixed_hashes >> (32 - num_bits)).astype(np.int32)
    table = jnp.zeros(2**num_bits, np.int32).at[buckets].max(jnp.arange(num_rows, dtype=np.int32))
    representatives = table[buckets]
    return jnp.where(hashes[representatives] == hashes, representatives, num_rows)
