"""The correction of label switching, so that each component's draws can be summarized.

Each draw is matched to a reference mixture by the Kullback-Leibler divergence of the complete data,
and the reference is refitted to the matched draws, as in Stephens (2000). The divergence depends on
all the parameters, so it also separates components that have the same mean.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxstat._core.execution import Executor, map_items
from jaxstat._core.numerics.systematic_sampling import sample_systematic_indices
from jaxstat._core.pytree import tree_index
from jaxstat._core.tracing import get_device
from jaxstat.mixture._model.matching import solve_assignment
from jaxstat.mixture._model.ordering import compute_component_order, permute_components
from jaxstat.mixture._protocol import Mixture, get_family

# The reference is fitted to NUM_REFERENCE_DRAWS draws, from several starts.
NUM_REFERENCE_DRAWS, NUM_REFERENCE_STARTS, NUM_REFERENCE_ITERATIONS = 256, 4, 4


class Alignment[M: Mixture](NamedTuple):
    model: M
    divergence: Array


def flatten_draws[M: Mixture](draws: M) -> M:
    """Merge the chain and draw axes."""
    return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), draws)


def subsample_draws[M: Mixture](draws: M, max_draws: int) -> M:
    """Return a flat batch of at most `max_draws` evenly spaced draws."""
    flat_draws = flatten_draws(draws)
    num_draws = len(flat_draws.log_weights)
    if num_draws <= max_draws:
        return flat_draws
    return tree_index(flat_draws, sample_systematic_indices(None, num_draws, max_draws))


@functools.partial(jax.jit, static_argnames="executor")
def relabel_draws[M: Mixture](
    draws: M, classes: Array, executor: Executor, reference: M | None = None
) -> M:
    """Return `(chain, draw)` draws with their components in the order of `reference`.

    Only components with equal exchangeability `classes` are permuted. By default the reference is
    fitted to `draws`.
    """
    if draws.num_components == 1:
        return draws
    if reference is None:
        reference = fit_sorted_reference(draws, classes, executor)
    aligned = align_draws(flatten_draws(draws), reference, classes, executor).model
    return jax.tree.map(lambda flat, leaf: flat.reshape(leaf.shape), aligned, draws)


@functools.partial(jax.jit, static_argnames="executor")
def fit_sorted_reference[M: Mixture](draws: M, classes: Array, executor: Executor) -> M:
    """Return `fit_reference` with its components in the order in which results list them."""
    reference = fit_reference(draws, classes, executor)
    return permute_components(reference, compute_component_order(reference, classes))


def fit_reference[M: Mixture](draws: M, classes: Array, executor: Executor) -> M:
    """Return a mixture that locally minimizes the mean divergence of the aligned draws."""
    sample, family = subsample_draws(draws, NUM_REFERENCE_DRAWS), get_family(draws)
    # On a GPU the time is that of the kernel launches, so all the starts share them.
    batch_size = 1 if _get_platform() == "cpu" else NUM_REFERENCE_STARTS

    def update_reference(reference: M, _: None) -> tuple[M, Array]:
        alignment = align_draws(sample, reference, classes, executor.divide(batch_size))
        return family.average_models(alignment.model, reference), alignment.divergence.mean()

    def refine_start(start: M) -> Alignment[M]:
        reference, divergences = lax.scan(update_reference, start, length=NUM_REFERENCE_ITERATIONS)
        return Alignment(reference, divergences[-1])

    indices = np.linspace(0, len(sample.log_weights) - 1, NUM_REFERENCE_STARTS).astype(int)
    results = map_items(refine_start, tree_index(sample, indices), executor, batch_size=batch_size)
    return tree_index(results.model, jnp.nanargmin(results.divergence))


def align_draws[M: Mixture](
    draws: M, reference: M, classes: Array, executor: Executor
) -> Alignment[M]:
    """Permute the components of a flat batch of draws to match those of `reference`."""
    family, platform = get_family(reference), _get_platform()
    compute_divergences = family.make_divergence(reference)

    def align_draw(draw: M) -> Alignment[M]:
        costs = jnp.where(classes[:, None] == classes[None], compute_divergences(draw), jnp.inf)
        order = solve_assignment(costs, draw.log_weights, platform)
        divergence = jnp.take_along_axis(costs, order[:, None], 1).sum()
        return Alignment(permute_components(draw, order), divergence)

    item_bytes = family.estimate_divergence_bytes(reference)
    return map_items(align_draw, draws, executor, item_bytes=item_bytes)


def _get_platform() -> str:
    """Return the default device's platform, as traced draws have none. It affects only speed."""
    return get_device().platform
