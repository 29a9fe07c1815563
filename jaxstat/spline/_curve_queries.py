"""The arithmetic of predictions from a `CurveDistribution`."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import ndtr, ndtri

from jaxstat._core.execution import Executor, map_items, map_rows
from jaxstat._core.numerics.double_word import DoubleWord
from jaxstat._core.numerics.sorting import compute_quantiles
from jaxstat._core.pytree import pytree, replace, static
from jaxstat.spline._basis import BSpline, compute_design_matrix, evaluate_curve
from jaxstat.spline._curve_distribution import NUM_CURVES, CurveDistribution

type Interval = tuple[DoubleWord, DoubleWord]


class ResponseInputs(NamedTuple):
    """The optional inputs of a query, with a first axis for the responses."""

    y: DoubleWord | None = None
    noise_stds: Array | None = None
    """Of the new rows, in place of the distribution's."""
    normals: Array | None = None


@pytree
class CurveQuery:
    """A distribution and the `(J, N)` rows at which to evaluate it."""

    bases: tuple[BSpline, ...]
    distribution: CurveDistribution
    rows: DoubleWord
    inputs: ResponseInputs
    tail_probability: Array | None
    """Outside each bound of an interval."""
    derivative: int = static()
    executor: Executor = static()

    def compute_mean(self) -> Array:
        """Return the mean curve in standardized units."""
        return evaluate_curve(self.bases, self.rows, self.distribution.mean, self.derivative)

    def map_deviations(
        self, function: Callable[..., Array], coefficients: Array, *row_values: Array | None
    ) -> Array:
        """Return `function(curves, *row_values)` by blocks of rows, for columns of coefficients."""

        def evaluate_block(block: tuple[DoubleWord, tuple[Array | None, ...]]) -> Array:
            rows, values = block
            design = compute_design_matrix(self.bases, rows, self.derivative)
            return function(coefficients.T @ design, *values)

        row_bytes = 8 * sum(coefficients.shape) * coefficients.dtype.itemsize
        return map_rows(evaluate_block, (self.rows, row_values), self.executor, row_bytes=row_bytes)

    def unstandardize(self, values: Array) -> DoubleWord:
        """Return standardized values of the curve, or of its derivative, in the data's units."""
        origin = jax.tree.map(lambda word: word * (self.derivative == 0), self.distribution.origin)
        return origin + self.distribution.scale * values

    def make_interval(self, offsets: Array) -> Interval:
        """Return the bounds at `(2, N)` standardized offsets from the mean."""
        mean = self.compute_mean()
        return self.unstandardize(mean + offsets[0]), self.unstandardize(mean + offsets[1])


@functools.partial(jax.jit, static_argnames="function")
@jax.default_matmul_precision("highest")
def run_query[Result](function: Callable[[CurveQuery], Result], query: CurveQuery) -> Result:
    """Return `function` of each response, and of each fit in a batch that `vmap` returned."""

    def evaluate(
        bases: tuple[BSpline, ...], distribution: CurveDistribution, inputs: ResponseInputs
    ) -> Result:
        return function(replace(query, bases=bases, distribution=distribution, inputs=inputs))

    evaluate_all = jax.vmap(evaluate, (None, 0, 0))
    for _ in range(query.distribution.scale.ndim - 1):
        evaluate_all = jax.vmap(evaluate_all, (0, 0, None))
    return evaluate_all(query.bases, query.distribution, query.inputs)


def _compute_norms(deviations: Array) -> Array:
    # Derivatives by an x in extreme units would overflow when squared.
    scale = lax.stop_gradient(jnp.abs(deviations).max(0))
    squares = ((deviations / jnp.where(scale > 0, scale, 1)[None]) ** 2).sum(0)
    return scale * jnp.sqrt(jnp.where(scale > 0, squares, 1))


def predict_mean(query: CurveQuery) -> DoubleWord:
    """Return the posterior mean."""
    return query.unstandardize(query.compute_mean())


def predict_std(query: CurveQuery) -> Array:
    """Return the posterior standard deviation."""
    distribution = query.distribution
    return distribution.scale * query.map_deviations(_compute_norms, distribution.factor)


def sample_curves(query: CurveQuery) -> DoubleWord:
    """Return one curve for each column of `query.inputs.normals`."""
    assert query.inputs.normals is not None
    coefficients = query.distribution.transform_normals(query.inputs.normals)
    deviations = query.map_deviations(lambda deviations: deviations, coefficients)
    return query.unstandardize(query.compute_mean()[None] + deviations)


def _compute_predictive_components(
    distribution: CurveDistribution, deviations: Array, noise_stds: Array | None
) -> tuple[Array, Array]:
    """Return the means and scales of equally weighted normals for a new, centered observation."""
    noise_std = distribution.noise_std[:, None]
    if noise_stds is not None:
        noise_std = noise_stds[None] / distribution.scale
    if distribution.is_sampled:
        return math.sqrt(len(deviations)) * deviations, noise_std
    return jnp.zeros_like(deviations[:1]), jnp.hypot(_compute_norms(deviations)[None], noise_std)


def compute_log_density(query: CurveQuery) -> Array:
    """Return the log predictive density of `query.inputs.y`."""
    distribution, inputs = query.distribution, query.inputs
    assert inputs.y is not None

    def evaluate_block(deviations: Array, residuals: Array, noise_stds: Array | None) -> Array:
        means, stds = _compute_predictive_components(distribution, deviations, noise_stds)
        log_densities = jax.scipy.stats.norm.logpdf((residuals[None] - means) / stds) - jnp.log(
            stds
        )
        return jax.nn.logsumexp(log_densities, 0) - math.log(len(log_densities))

    residuals = (inputs.y - distribution.origin) / distribution.scale - query.compute_mean()
    values = query.map_deviations(evaluate_block, distribution.factor, residuals, inputs.noise_stds)
    return values - jnp.log(distribution.scale)


def compute_curve_interval(query: CurveQuery) -> Interval:
    """Return pointwise credible bounds for the curve."""
    tail = query.tail_probability
    assert tail is not None

    def compute_offsets(deviations: Array) -> Array:
        if query.distribution.is_sampled:
            return math.sqrt(len(deviations)) * compute_quantiles(
                deviations, jnp.stack([tail, 1 - tail])
            )
        return jnp.outer(jnp.stack([ndtri(tail), -ndtri(tail)]), _compute_norms(deviations))

    return query.make_interval(query.map_deviations(compute_offsets, query.distribution.factor))


def compute_observation_interval(query: CurveQuery) -> Interval:
    """Return pointwise bounds for a new observation."""
    distribution, tail = query.distribution, query.tail_probability
    assert tail is not None

    def compute_lower_quantile(means: Array, stds: Array) -> Array:
        """Run Newton's method on the probit of the mixture's CDF, which is nearly linear."""
        total_std = jnp.sqrt((means**2 + stds**2).mean(0))
        quantile = ndtri(tail) * total_std
        for _ in range(4 * distribution.is_sampled):
            scores = (quantile[None] - means) / stds
            probit = ndtri(ndtr(scores).mean(0))
            slope = (jnp.exp((probit[None] ** 2 - scores**2) / 2) / stds).mean(0)
            quantile -= (probit - ndtri(tail)) / jnp.maximum(slope, 0.5 / total_std)
        return quantile

    def compute_offsets(deviations: Array, noise_stds: Array | None) -> Array:
        means, stds = _compute_predictive_components(distribution, deviations, noise_stds)
        return jnp.stack(
            [compute_lower_quantile(means, stds), -compute_lower_quantile(-means, stds)]
        )

    offsets = query.map_deviations(compute_offsets, distribution.factor, query.inputs.noise_stds)
    return query.make_interval(offsets)


def compute_simultaneous_band(query: CurveQuery) -> Interval:
    """Return the multiple of the pointwise deviation that contains entire simulated curves."""
    distribution, tail = query.distribution, query.tail_probability
    assert tail is not None
    std = query.map_deviations(_compute_norms, distribution.factor)
    rank = distribution.factor.shape[1]
    if distribution.is_sampled:
        coefficients = math.sqrt(rank) * distribution.factor
    else:
        normals = jax.random.normal(jax.random.key(0), (rank, NUM_CURVES))
        coefficients = distribution.transform_normals(normals)
    positive_std = jnp.where(std > 0, std, 1)
    row_bytes = 4 * coefficients.shape[1] * coefficients.dtype.itemsize
    block_rows = min(len(std), query.executor.get_batch_size(row_bytes))

    def compute_max_scores(start: Array) -> Array:
        rows, block_std = jax.tree.map(
            lambda leaf: lax.dynamic_slice_in_dim(leaf, start, block_rows, -1),
            (query.rows, positive_std),
        )
        design = compute_design_matrix(query.bases, rows, query.derivative) / block_std[None]
        return jnp.abs(coefficients.T @ design).max(1)

    starts = jnp.arange(0, len(std), block_rows)
    max_scores = map_items(compute_max_scores, starts, query.executor, batch_size=1).max(0)
    multiplier = jnp.maximum(jnp.quantile(max_scores, 1 - 2 * tail), -ndtri(tail))
    return query.make_interval(jnp.outer(jnp.stack([-multiplier, multiplier]), std))


INTERVAL_FUNCTIONS = {
    "curve": compute_curve_interval,
    "observation": compute_observation_interval,
    "simultaneous": compute_simultaneous_band,
}
