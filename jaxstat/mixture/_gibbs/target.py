"""The posterior distribution that the chains sample."""

from typing import Protocol

from jax import Array

from jaxstat._core.pytree import pytree
from jaxstat.mixture._data.dataset import Dataset
from jaxstat.mixture._model.constraints import FixedParameters, ModelConstraints
from jaxstat.mixture._protocol import Mixture, ParameterDistribution


class Hyperparameters(Protocol):
    """A family's prior in its public form, which does not depend on the number of components."""

    @property
    def concentration(self) -> Array: ...


@pytree
class PosteriorTarget[PriorType: Hyperparameters, RedundancyType]:
    """The inputs of a run that are constant during its loop."""

    dataset: Dataset
    prior: PriorType
    broadcast_prior: ParameterDistribution
    """`prior` with an axis for the components. A padding component has concentration 0."""
    num_warmup: Array | int
    fixed: FixedParameters | None = None
    redundancy: RedundancyType | None = None
    """The columns that are not sampled. The other fields describe only the retained columns."""

    @property
    def is_exchangeable(self) -> bool:
        """Whether neither the prior nor a known label can distinguish the components."""
        return self.prior.concentration.size == 1 and not self.dataset.has_labels

    def get_exchangeability_classes(self, model: Mixture) -> Array:
        """Return a value per component, which is equal for components that may be permuted."""
        constraints = ModelConstraints(self.broadcast_prior, fixed=self.fixed)
        return constraints.get_exchangeability_classes(model, self.dataset)
