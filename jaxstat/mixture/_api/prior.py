"""The conjugate prior of a Gaussian mixture."""

import jax
from jax import Array
from jax.sharding import Mesh

from jaxstat._core.data.partitioned import restore_keyboard_interrupt
from jaxstat._core.execution import make_executor
from jaxstat._core.pytree import (
    cast_to_working_precision,
    construct_unchecked,
    format_repr,
    pytree,
    replace,
)
from jaxstat._core.tracing import is_concrete, is_eager
from jaxstat._core.types import ArrayLike, DataLike
from jaxstat._core.validation.arguments import check_type, validate_integer
from jaxstat._core.validation.arrays import validate_hyperparameter
from jaxstat._core.validation.frames import get_column_names
from jaxstat._core.validation.input_schema import (
    copy_schema,
    match_input,
    remove_schema,
    set_schema,
)
from jaxstat.conjugate._normal_inverse_wishart import NormalParameters
from jaxstat.mixture._api.default_prior import derive_hyperparameters, fit_best_pilot, fit_pilot
from jaxstat.mixture._data.column_statistics import build_dataset
from jaxstat.mixture._data.dataset import Dataset
from jaxstat.mixture._data.validation import validate_input
from jaxstat.mixture._em.result import Fit
from jaxstat.mixture._gaussian.conjugate import Conditional, broadcast_prior, compute_posterior
from jaxstat.mixture._gaussian.covariance_structures import (
    CovarianceType,
    check_covariance,
    is_dense,
)
from jaxstat.mixture._gaussian.redundancy import (
    Redundancy,
    build_retained_dataset,
    find_redundancy,
)
from jaxstat.mixture._gaussian.statistics import Statistics

DEFAULT_CONCENTRATION = 1.0


@pytree
class Prior(NormalParameters):
    """Weights ~ Dirichlet, Σ ~ InverseWishart(dof, scale), μ ~ N(mean, Σ / mean_precision).

    A tied model has one such Σ. A diagonal one has σ²ⱼ ~ InverseGamma(dof / 2, scaleⱼⱼ / 2), and a
    spherical one σ² ~ InverseGamma(dof / 2, trace(scale) / 2D). All are in the data's units.

    Args:
        concentration: a scalar, or `(K,)`.
        mean: `(D,)`, or a scalar for one column.
        mean_precision: the prior sample size of `mean`.
        dof: the degrees of freedom; above D - 1 for full and tied covariances.
        scale: `(D, D)`, or a scalar for that multiple of the identity.

    Raises:
        ValueError: if a hyperparameter has an invalid shape or value.
    """

    concentration: Array

    def __init__(
        self,
        concentration: ArrayLike,
        mean: ArrayLike,
        mean_precision: ArrayLike,
        dof: ArrayLike,
        scale: ArrayLike,
    ) -> None:
        super().__init__(mean, mean_precision, dof, scale)
        object.__setattr__(self, "concentration", _validate_concentration(concentration))

    @classmethod
    @restore_keyboard_interrupt
    def from_data(
        cls,
        x: DataLike,
        num_components: int | None = None,
        *,
        concentration: ArrayLike = DEFAULT_CONCENTRATION,
        covariance: CovarianceType = "full",
        sample_weight: DataLike | None = None,
        missing: bool | None = None,
        mesh: Mesh | None = None,
    ) -> "Prior":
        """Return the weak default prior of `gibbs`, scaled to the variance within clusters.

        It is derived from a maximum-likelihood fit with a fixed key, so it depends only on `x`.

        Args:
            x, covariance, sample_weight, missing, mesh: as in `fit`.
            num_components: K of that fit. By default it has the best BIC among 1 to 9, which gives
                the default prior of `log_evidence` for every K.
            concentration: as in `Prior`.

        Raises:
            ValueError: if an argument is invalid, or `mesh` is set without `num_components`.
        """
        if num_components is None and mesh is not None:
            raise ValueError("mesh needs num_components: the search over it runs on one device.")
        executor = make_executor(x, mesh=mesh, shard="both")
        can_stream = num_components is not None and is_eager(x, sample_weight)
        validated = validate_input(
            x, sample_weight, missing, executor=executor, allow_streaming=can_stream
        )
        validated.check_observed_columns()
        check_covariance(covariance)
        concentration = _validate_concentration(concentration)
        if num_components is None:
            dataset, redundancy = build_retained_dataset(validated, covariance, None)
            prior = derive_prior_from_fit(fit_best_pilot(validated, dataset, covariance), dataset)
        else:
            num_components = validate_integer("num_components", num_components)
            validated.check_distinct_rows(num_components)
            # Streamed rows cannot be copied without their redundant columns, so all are fitted.
            dataset = build_dataset(validated)
            redundancy = find_redundancy(validated, dataset, covariance)
            is_traced = not is_concrete(validated.rows, validated.weights)
            pilot = fit_pilot(dataset, num_components, covariance, mesh, needs_gradient=is_traced)
            prior = derive_prior_from_fit(pilot, dataset, redundancy)
        prior = prior if redundancy is None else redundancy.restore_prior(prior)
        # Streamed rows are read by callbacks, whose errors and interrupts belong to this call.
        prior = prior if dataset.is_in_memory else jax.block_until_ready(prior)
        return set_schema(replace(prior, concentration=concentration), get_column_names(x))

    def update(self, statistics: Statistics) -> Conditional:
        """Return the posterior given `statistics`, which has `mode()` and `sample(key)`.

        Raises:
            ValueError: if `statistics` has other columns or components than the prior.
        """
        check_type("statistics", statistics, Statistics)
        match_input(None, statistics, self)
        prior = validate_prior(self, statistics.covariance, *statistics.first_moment.shape)
        return copy_schema(_compute_posterior(prior, remove_schema(statistics)), statistics)

    def __repr__(self) -> str:
        return format_repr(self, "concentration", "mean", "mean_precision", "dof", "scale")


_compute_posterior = jax.jit(compute_posterior)


def check_prior(prior: Prior, covariance: str, num_components: int, dim: int) -> None:
    """Raise `ValueError` unless `prior` is a valid `Prior` for a model of this shape."""
    check_type("prior", prior, Prior)
    if (prior_dim := len(prior.scale_cholesky)) != dim:
        raise ValueError(f"x has {dim} columns, but the prior's mean has {prior_dim}.")
    if prior.concentration.shape not in ((), (1,), (num_components,)):
        raise ValueError(
            f"The prior has {len(prior.concentration)} concentrations for {num_components} "
            "components."
        )
    if is_dense(covariance):
        prior.check_dof("The prior's dof")


def validate_prior(prior: Prior, covariance: str, num_components: int, dim: int) -> Conditional:
    """Check `prior`, and return it broadcast to the components of a model."""
    check_prior(prior, covariance, num_components, dim)
    prior = cast_to_working_precision(remove_schema(prior))
    return broadcast_prior(prior, covariance, num_components)


def derive_prior_from_fit(
    fit: Fit, dataset: Dataset, redundancy: Redundancy | None = None
) -> Prior:
    """Return the default prior for a fit to `dataset`, in the columns that `redundancy` retains."""
    normal = derive_hyperparameters(
        fit.model, fit.collapsed, dataset.iqr, dataset.effective_num_rows, redundancy
    )
    return construct_unchecked(
        Prior,
        concentration=_validate_concentration(DEFAULT_CONCENTRATION),
        location=normal.location,
        mean_precision=normal.mean_precision,
        dof=normal.dof,
        scale_cholesky=normal.scale_cholesky,
    )


def _validate_concentration(concentration: ArrayLike) -> Array:
    return validate_hyperparameter("concentration", concentration, max_ndim=1)
