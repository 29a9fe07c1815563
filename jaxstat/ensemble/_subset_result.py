"""The posterior over subsets in the units of the data, as a predictor."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxstat._core.execution import Executor, map_rows
from jaxstat._core.numerics import linalg
from jaxstat._core.numerics.double_word import DoubleWord
from jaxstat._core.numerics.float64 import project_rows
from jaxstat._core.pytree import pytree
from jaxstat._core.table import Table, TableMixin
from jaxstat._core.tracing import is_concrete, to_device
from jaxstat._core.types import DataLike, HostOrDeviceArray
from jaxstat.ensemble._g_prior import GPriorProblem, SubsetPosterior
from jaxstat.learners._linear import LinearModel
from jaxstat.learners._predictor import Predictor
from jaxstat.learners._target_encoding import TargetEncoding

# Convergence limits: the standard error of an inclusion probability, and the rounding error of a
# log weight.
MAX_INCLUSION_ERROR, MAX_LOG_WEIGHT_ERROR = 0.02, 0.1


@pytree
class Subsets(Predictor, TableMixin):
    """The posterior over subsets. `coefficients` are its means, with zeros for excluded columns."""

    inclusion: Array
    """`(P,)`: the posterior inclusion probability of each column."""
    inclusion_error: Array
    """Its standard error over the chains, or zero if it is exact."""
    coefficient_std: Array
    noise_std: Array
    """The square root of the posterior mean of the noise variance."""
    top_models: Array
    """`(T, P)`: the most probable subsets as masks, in descending order."""
    top_probabilities: Array
    covariance_factor: Array | DoubleWord
    """A square root of the covariance of the mean response and the coefficients."""
    _public_fields = "inclusion", "coefficients", "coefficient_std", "noise_std", "converged"

    def std(self, x: DataLike) -> Array:
        """Return the posterior standard deviation of E[y | x], within and between subsets."""
        return _compute_std(self, self._validate_rows(x), self._make_executor())

    @property
    def table(self) -> Table:
        """Each column's inclusion probability, and the mean and std of its coefficient."""
        names = tuple(map(str, self.names or (f"x[{j}]" for j in range(self.num_columns))))
        columns = {
            "inclusion": np.asarray(self.inclusion),
            "mean": np.asarray(self.coefficients) + 0.0,  # So that zero prints without a sign.
            "sd": np.asarray(self.coefficient_std),
        }
        return Table(names, columns, {"inclusion": ".3f", "mean": ".4g", "sd": ".3g"})

    def _is_unbatched(self) -> bool:
        return not self.converged.ndim

    def _get_caption(self) -> str:
        return "Subsets"

    def __repr__(self) -> str:
        has_values = isinstance(self.inclusion, HostOrDeviceArray) and is_concrete(self)
        return repr(self.table) if has_values and self._is_unbatched() else "Subsets(...)"


class PosteriorSummary(NamedTuple):
    """The arrays of `Subsets`, in the precision in which they were computed."""

    coefficients: Array
    inclusion: Array
    inclusion_error: Array
    coefficient_std: Array
    noise_std: Array
    top_models: Array
    top_probabilities: Array
    covariance_factor: Array
    converged: Array


def summarize_posterior(problem: GPriorProblem, posterior: SubsetPosterior) -> PosteriorSummary:
    """Convert the moments of standardized least-squares coefficients to the units of the data."""
    moments, shrinkage = posterior.moments, problem.shrinkage
    x_stds, y_std = problem.stds[:-1], problem.stds[-1]
    scales, mean = y_std / jnp.where(x_stds > 0, x_stds, jnp.inf), shrinkage * moments.first_moment
    variances = shrinkage * moments.second_moment_diagonal - mean**2
    finfo = jnp.finfo(mean.dtype)
    jitter = 16 * finfo.eps * jnp.diagonal(moments.second_moment) + finfo.tiny**0.5
    rotation = None if problem.factor is None else problem.factor.rotation
    rotated_mean = mean if rotation is None else rotation @ mean
    covariance = shrinkage * moments.second_moment - jnp.outer(rotated_mean, rotated_mean)
    factor = linalg.cholesky(covariance + jnp.diag(jitter), jitter)
    factor = scales[:, None] * (factor if rotation is None else rotation.T @ factor)
    mean_response_std = y_std * jnp.sqrt(moments.noise_variance)
    log_weight_error = finfo.eps / moments.noise_variance
    is_precise = (log_weight_error > 0) & (log_weight_error < MAX_LOG_WEIGHT_ERROR)
    return PosteriorSummary(
        coefficients=scales * mean,
        inclusion=jnp.minimum(moments.inclusion, 1),
        inclusion_error=posterior.inclusion_error,
        coefficient_std=scales * jnp.sqrt(jnp.maximum(variances, finfo.tiny)),
        noise_std=y_std * jnp.sqrt(problem.total_weight * moments.noise_variance),
        top_models=posterior.top_masks,
        top_probabilities=posterior.top_probabilities,
        covariance_factor=jax.scipy.linalg.block_diag(mean_response_std, factor),
        converged=(posterior.inclusion_error.max() <= MAX_INCLUSION_ERROR) & is_precise,
    )


def build_subsets(
    summary: PosteriorSummary,
    problem: GPriorProblem,
    encoding: TargetEncoding,
    requires_exact_rows: bool,
) -> Subsets:
    """Transfer `summary` to the device. With `needs_exact`, predictions use double words."""
    convert = DoubleWord.split if requires_exact_rows else to_device
    top_models, top_probabilities = summary.top_models, summary.top_probabilities
    if is_concrete(summary):
        is_possible = top_probabilities > 0
        top_models, top_probabilities = top_models[is_possible], top_probabilities[is_possible]
    x_means = DoubleWord.split(problem.means[:-1])
    return Subsets(
        model=LinearModel(x_means, to_device(np.zeros(1)), convert(summary.coefficients[None])),
        origin=DoubleWord.split(problem.means[-1:]),
        target_scale=to_device(problem.stds[-1:]),
        converged=jax.device_put(summary.converged),
        encoding=encoding,
        num_columns=problem.num_columns,
        allows_nan=False,
        inclusion=to_device(summary.inclusion),
        inclusion_error=to_device(summary.inclusion_error),
        coefficient_std=to_device(summary.coefficient_std),
        noise_std=to_device(summary.noise_std),
        top_models=jax.device_put(top_models),
        top_probabilities=to_device(top_probabilities),
        covariance_factor=convert(summary.covariance_factor),
    )


@jax.jit(static_argnames="executor")
def _compute_std(subsets: Subsets, rows: DoubleWord, executor: Executor) -> Array:
    # The mean response is independent of the coefficients.
    mean_response_std = jax.tree.leaves(subsets.covariance_factor)[0][0, 0]
    factor = jax.tree.map(lambda leaf: leaf[1:, 1:].T, subsets.covariance_factor)
    scale = subsets.target_scale[0]

    def process_block(block: DoubleWord) -> Array:
        terms = project_rows(factor, block, subsets.model.center)
        terms = jnp.concatenate([jnp.full_like(terms[:1], mean_response_std), terms])
        return scale * jnp.linalg.norm(terms / scale, axis=0)

    return map_rows(process_block, rows, executor, row_bytes=32 * (subsets.num_columns + 1))
