"""A posterior's draws as named variables, for diagnostics, summaries and ArviZ."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxstat._core.execution.memory import check_device_memory
from jaxstat._core.numerics import linalg
from jaxstat._core.numerics.linalg import MAX_WHITENED_DISTANCE
from jaxstat._core.tracing import get_float_dtype
from jaxstat._core.types import ArrayLike, HostOrDeviceArray
from jaxstat._core.validation.frames import ColumnNames
from jaxstat.mcmc._summary import export_to_arviz
from jaxstat.mixture._data.dataset import Dataset
from jaxstat.mixture._gaussian.distribution import GaussianMixture
from jaxstat.mixture._gaussian.redundancy import Redundancy
from jaxstat.mixture._gibbs.target import PosteriorTarget
from jaxstat.mixture._gibbs.transition import GibbsDraw

if TYPE_CHECKING:
    from xarray import DataTree

DEFAULT_DIMS = {
    "weights": ["component"],
    "means": ["component", "column"],
    "covariances": ["component", "column", "other_column"],
    "x": ["row", "column"],
    "row_density": ["row"],
}


def get_parameters(draws: GaussianMixture) -> dict[str, HostOrDeviceArray]:
    """Return the weights, the means and the dense covariances."""
    required_bytes = 2 * draws.locations.high.size * draws.dim * get_float_dtype().itemsize
    description = "The draws' full covariance matrices"
    check_device_memory(required_bytes, description, "Store fewer draws.", draws)
    return {"weights": draws.weights, "means": draws.means, "covariances": draws.covariances}


@jax.jit
def standardize_parameters(draws: GaussianMixture, dataset: Dataset) -> dict[str, Array]:
    """Return the weights, and the means and distinct covariances relative to the first draw.

    Invalid traced input cannot raise, so it makes the weights NaN and the run unconverged.
    """
    scales = linalg.compute_marginal_std(draws.cholesky_factors[:1, :1])
    factors = draws.cholesky_factors / scales[..., None]
    clipped = jnp.clip(factors, -MAX_WHITENED_DISTANCE, MAX_WHITENED_DISTANCE)
    covariances = linalg.compute_gram_matrix(jnp.where(jnp.isfinite(factors), clipped, jnp.nan))
    return {
        "weights": jnp.where(dataset.is_valid, draws.weights, jnp.nan),
        "means": draws.locations - draws.locations[:1, :1],
        "covariances": covariances[..., *np.tril_indices(factors.shape[-2], m=factors.shape[-1])],
    }


def get_standardized_names(
    name: str, draws: GaussianMixture, redundancy: Redundancy | None
) -> list[str]:
    """Return the names of the scalars of `standardize_parameters`' means or covariances."""
    columns = range(draws.dim) if redundancy is None else redundancy.retained
    if name == "means":
        return [f"means[{k}, {j}]" for k in range(draws.num_components) for j in columns]
    num_factors, height, width = draws.cholesky_factors.shape[-3:]
    row_indices, column_indices = np.tril_indices(height, m=width)
    entries = list(zip(row_indices, column_indices if width > 1 else row_indices, strict=True))
    return [
        f"{name}[{k}, {columns[i]}, {columns[j]}]" for k in range(num_factors) for i, j in entries
    ]


def get_fixed_masks(
    variables: Mapping[str, HostOrDeviceArray], draws: GaussianMixture, target: PosteriorTarget
) -> dict[str, np.ndarray]:
    """Return which elements of each variable may be constant by design."""
    # A weight is 1 if there is one component, and may round to 0 or 1 under a sparse prior.
    fixed_names = "weights", *(() if target.fixed is None else target.fixed.names)
    masks = {name: np.full(v.shape[2:], name in fixed_names) for name, v in variables.items()}
    if masks["covariances"].ndim < 3:  # Standardized parameters have no other constants.
        return masks
    if not draws.structure.is_dense:
        masks["covariances"] |= ~np.eye(draws.dim, dtype=bool)
    if target.redundancy is not None:
        is_redundant = ~np.isin(np.arange(draws.dim), target.redundancy.retained)
        masks["means"] |= is_redundant
        masks["covariances"] |= is_redundant | is_redundant[:, None]
    return masks


def insert_column_names(element_name: str, column_names: ColumnNames) -> str:
    """Replace the column indices of an element's name: "means[0, 1]" by "means[0, height]"."""
    prefix, *indices = element_name.removesuffix("]").split(", ")
    return ", ".join([prefix, *(str(column_names[int(index)]) for index in indices)]) + "]"


def export_posterior(
    draws: GibbsDraw[GaussianMixture],
    target: PosteriorTarget,
    column_names: ColumnNames | None,
    log_likelihood: bool,
    dims: Mapping[str, Sequence[str]],
    coords: Mapping[str, ArrayLike],
) -> "DataTree":
    """Implement `Posterior.to_arviz`. Each row is repeated according to its weight."""
    model, dataset = draws.model, target.dataset
    groups: dict[str, Mapping[str, HostOrDeviceArray]] = {
        "posterior": get_parameters(model),
        "sample_stats": {"num_occupied": draws.num_occupied},
        "observed_data": {},
    }
    if log_likelihood or dataset.is_addressable:
        x, weights, _ = dataset.to_numpy()
        if target.redundancy is not None:
            x = target.redundancy.restore_rows(x)
        num_rows = len(x) if weights is None else int(dataset.total_weight)
        values_per_row = model.log_weights[..., 0].size * bool(log_likelihood) + 2 * dataset.dim
        check_device_memory(
            2 * num_rows * values_per_row * get_float_dtype().itemsize,
            f"The values of {num_rows:,} rows",
            "Increase thin, or omit log_likelihood.",
            model,
        )
        x = x if weights is None else np.repeat(x, weights.astype(int), 0)
        groups["observed_data"] = {"x": x}
        if log_likelihood:
            groups["log_likelihood"] = {"row_density": model.log_prob(x)}
    if column_names:
        coords = {"column": list(column_names), "other_column": list(column_names), **coords}
    return export_to_arviz(groups, {**DEFAULT_DIMS, **dims}, coords)
