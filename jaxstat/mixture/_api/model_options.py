"""The arguments of `gibbs` that specify the model, and the target that they define."""

import dataclasses
from collections.abc import Iterable, Mapping

import jax
import numpy as np
from jax import Array

from jaxstat._core.execution.compilation import is_first_call
from jaxstat._core.pytree import replace, tree_index
from jaxstat._core.tracing import is_eager
from jaxstat._core.types import ArrayLike
from jaxstat._core.validation.arguments import check_type
from jaxstat._core.validation.input_schema import (
    remove_schema,
)
from jaxstat.mcmc._config import SamplingConfig
from jaxstat.mixture._api.prior import Prior, check_prior, validate_prior
from jaxstat.mixture._data.dataset import Dataset
from jaxstat.mixture._gaussian.conversion import validate_model
from jaxstat.mixture._gaussian.covariance_structures import (
    check_covariance,
)
from jaxstat.mixture._gaussian.distribution import GaussianMixture
from jaxstat.mixture._gaussian.fixed_parameters import validate_fixed
from jaxstat.mixture._gaussian.redundancy import (
    Redundancy,
    reject_traced_redundancy,
)
from jaxstat.mixture._gibbs.target import PosteriorTarget
from jaxstat.mixture._model.constraints import FixedParameters

FixedArgument = str | Iterable[str] | Mapping[str, ArrayLike] | None


@dataclasses.dataclass(frozen=True)
class ModelOptions:
    """Validated arguments, without column names."""

    num_components: int
    covariance: str
    prior: Prior | None
    starts: GaussianMixture | None
    """With a leading axis."""
    fixed: FixedParameters | None
    redundancy: Redundancy | None = None
    """If it is set, the other fields describe only the retained columns."""

    def get_identity(self) -> tuple[object, ...]:
        """Return the values that identify a checkpoint, in the order of existing checkpoints."""
        fixed_names = self.fixed and self.fixed.names
        return (
            self.num_components,
            self.covariance,
            self.prior,
            self.starts,
            self.fixed,
            fixed_names,
        )

    def marginalize(self, redundancy: Redundancy | None) -> "ModelOptions":
        """Return the options for the columns that `redundancy` retains."""
        if redundancy is None:
            return self
        prior, starts, fixed = self.prior, self.starts, self.fixed
        return dataclasses.replace(
            self,
            prior=prior and redundancy.marginalize_prior(prior),
            starts=starts and redundancy.marginalize_model(starts),
            fixed=fixed and replace(fixed, model=redundancy.marginalize_model(fixed.model)),
            redundancy=redundancy,
        )

    def is_first_eager_run(self, key: Array, dataset: Dataset, config: SamplingConfig) -> bool:
        """Whether the run is eager, and no earlier one had its shapes and options."""
        arrays = key, dataset, self.prior, self.starts, self.fixed
        options = self.num_components, self.covariance, config
        return is_eager(arrays) and is_first_call(arrays, options)

    def build_target(self, dataset: Dataset, config: SamplingConfig) -> PosteriorTarget:
        """Without a prior, use a placeholder with the default prior's shapes, for compilation."""
        prior = self.prior or Prior(1, np.zeros(dataset.dim), 1, dataset.dim + 2, 1)
        return PosteriorTarget(
            dataset=reject_traced_redundancy(dataset, self.covariance, prior),
            prior=prior,
            broadcast_prior=validate_prior(
                prior, self.covariance, self.num_components, dataset.dim
            ),
            num_warmup=config.num_warmup,
            fixed=self.fixed,
            redundancy=self.redundancy,
        )


def validate_model_options(
    num_components: int,
    covariance: str | None,
    prior: Prior | None,
    start: GaussianMixture | None,
    fixed: FixedArgument,
    dim: int,
    config: SamplingConfig,
) -> ModelOptions:
    """Check the arguments against each other and against data with `dim` columns."""
    starts = None
    if start is not None:
        starts = _validate_starts(start, covariance, num_components, dim, config.num_starts)
    if covariance is None:
        covariance = "full" if starts is None else starts.covariance
    check_covariance(covariance)
    first_start = None if starts is None or fixed is None else tree_index(starts, 0)
    fixed_parameters = validate_fixed(fixed, first_start, covariance, num_components, dim)
    if prior is not None:
        check_prior(prior, covariance, num_components, dim)
        prior = remove_schema(prior)
    return ModelOptions(num_components, covariance, prior, starts, fixed_parameters)


def _validate_starts(
    start: GaussianMixture,
    covariance: str | None,
    num_components: int,
    dim: int,
    num_starts: int,
) -> GaussianMixture:
    check_type("start", start, GaussianMixture)
    batch_shape = start.log_weights.shape[:-1]
    if start.num_components != num_components:
        raise ValueError(f"start has {start.num_components} components, not {num_components}.")
    if batch_shape not in ((), (num_starts,)):
        raise ValueError(
            f"start must be one mixture or {num_starts}, but has the batch shape {batch_shape}."
        )
    if not batch_shape:
        return _add_leading_axis(validate_model("start", start, covariance, dim))
    return jax.vmap(lambda model: validate_model("start", model, covariance, dim))(start)


@jax.jit
def _add_leading_axis(model: GaussianMixture) -> GaussianMixture:
    return tree_index(model, None)
