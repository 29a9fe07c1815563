"""What EM and Gibbs require of a mixture's components.

To add a family, subclass `Mixture`, `SufficientStatistics`, `ParameterDistribution`,
`LocalCoordinates` and `ComponentFamily`, and register it with `get_family`. The algorithms supply
the known labels, sample weights, row blocks and all loops. `tests/mixture/poisson_family.py` is a
complete example, and `_model.capabilities` lists the optional extensions. The public calls in
`_api` validate and construct Gaussian mixtures only, so a new family also needs its entry there.
"""

import abc
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial
from jaxtyping import Bool, Float

from jaxstat._core.numerics.double_word import DoubleWord
from jaxstat._core.pytree import InputSchemaMixin, count_bytes
from jaxstat._core.table import TableMixin
from jaxstat.mixture._data.dataset import Dataset


class Mixture(InputSchemaMixin, TableMixin):
    """The parameters of a mixture of K components. Subclasses are pytrees.

    After any batch axes, each leaf has an axis of length K, or 1 if all components share it.
    """

    log_weights: Array

    @property
    def num_components(self) -> int:
        """The number of components, K."""
        return self.log_weights.shape[-1]

    @property
    def dim(self) -> int:
        """The number of columns, D."""
        raise NotImplementedError

    @property
    def dtype(self) -> np.dtype:
        """The floating-point type of the parameters."""
        return self.log_weights.dtype

    @property
    def weights(self) -> Array:
        """The mixing weights, of shape `(K,)`."""
        return jnp.exp(self.log_weights)

    def _is_unbatched(self) -> bool:
        return self.log_weights.ndim == 1


class SufficientStatistics:
    """Sums over the rows, weighted by their assignments to components. Subclasses are pytrees."""

    counts: Array
    """The total weight of each component's rows."""


class ParameterDistribution[Model: Mixture]:
    """A distribution over mixtures: a prior, or the posterior given the assignments.

    Subclasses are pytrees whose leaves have a leading axis as in `Mixture`.
    """

    concentration: Array
    """The Dirichlet parameters of the mixing weights. Zero marks an inactive component."""

    def mode(self) -> Model:
        """Return the most probable mixture."""
        raise NotImplementedError

    def sample(self, key: Array) -> Model:
        """Return one random mixture."""
        raise NotImplementedError


class LocalCoordinates[Model: Mixture](abc.ABC):
    """Unconstrained coordinates with their origin at `reference`, which gets no gradient.

    A point has a leading axis of K. The scaling makes a component's complete-data Fisher
    information its weight times the identity, so that steps can be measured in nats per row.
    """

    def __init__(self, reference: Model) -> None:
        self.reference: Model = lax.stop_gradient(reference)

    @abc.abstractmethod
    def encode(self, model: Model) -> Array:
        """Return the coordinates of `model`."""

    @abc.abstractmethod
    def decode(self, point: Array) -> Model:
        """Return the model at `point`."""

    @abc.abstractmethod
    def estimate_rounding_error(self) -> Array:
        """Return a bound on the rounding error of each coordinate."""

    def compute_squared_norm(self, step: Array) -> Array:
        """Return the Kullback-Leibler divergence per row that `step` causes, to second order."""
        weights = jnp.expand_dims(self.reference.weights, range(1, step.ndim))
        return (weights * step**2).sum() / 2

    def compute_distance(self, model: Model) -> Array:
        """Return the squared norm of the step to `model`, without its rounding error."""
        step = jnp.abs(self.encode(lax.stop_gradient(model))) - self.estimate_rounding_error()
        return self.compute_squared_norm(jnp.clip(step, 0, 1e9))


class ComponentFamily[
    Model: Mixture,
    Statistics: SufficientStatistics,
    Distribution: ParameterDistribution,
](abc.ABC):
    """The formulas of one type of component. Subclasses are frozen dataclasses without arrays.

    `rows` have shape `(D, N)`, so that arithmetic runs along the last axis.
    """

    parameter_fields: ClassVar[Mapping[str, str]] = {"weights": "log_weights"}
    """The model's field for each name that `FixedParameters` accepts."""

    @abc.abstractmethod
    def compute_log_joint(
        self,
        model: Model,
        rows: DoubleWord,
        observed_mask: Bool[Array, "dim rows"] | None = None,
        max_missing: int = 0,
    ) -> Float[Array, "components rows"]:
        """Return log p(row, component), over the observed values of each row.

        `max_missing` bounds the number of missing values per row.
        """

    @abc.abstractmethod
    def accumulate_statistics(
        self, model: Model, rows: DoubleWord, responsibilities: Float[Array, "components rows"]
    ) -> Statistics:
        """Return the statistics of complete rows. `responsibilities` include the row weights."""

    @abc.abstractmethod
    def update_posterior(
        self, prior: Distribution | None, statistics: Statistics, dataset: Dataset
    ) -> Distribution:
        """Return the posterior given `statistics`, under a flat prior if `prior` is None."""

    @abc.abstractmethod
    def compute_log_prior(self, prior: Distribution, model: Model) -> Array:
        """Return the log density that `prior.mode()` maximizes."""

    @abc.abstractmethod
    def initialize_model(
        self, log_weights: Array, seed_rows: DoubleWord, residual_std: Array, dataset: Dataset
    ) -> Model:
        """Return a start with a component at each of the `(K, D)` `seed_rows`.

        `residual_std` is each column's root mean square distance from the nearest seed.
        """

    @abc.abstractmethod
    def make_coordinates(self, reference: Model) -> LocalCoordinates[Model]:
        """Return the coordinates of the stopping rule, SQUAREM and implicit gradients."""

    @abc.abstractmethod
    def make_divergence(self, reference: Model) -> Callable[[Model], Array]:
        """Return the function from a model to the `(K, K)` costs of relabeling it.

        Entry `[k, j]` is the weight of the model's component `j` times its expectation of
        -log p(row, component `k`) under `reference`, up to a constant.
        """

    @abc.abstractmethod
    def average_models(self, models: Model, reference: Model) -> Model:
        """Return the mixture whose components match the pooled moments of a batch of `models`."""

    @abc.abstractmethod
    def get_sort_keys(self, model: Model) -> list[Array]:
        """Return the keys that order the components of results, least significant first."""

    @abc.abstractmethod
    def count_parameters(
        self,
        num_components: int | Array,
        dim: int,
        fixed_names: tuple[str, ...] = (),
        structure_index: int | Array | None = None,
    ) -> int | Array:
        """Return the number of free parameters, including the mixing weights."""

    def project_model(self, model: Model, structure_index: int | Array) -> Model:
        """Project `model` onto a submodel; see `ModelConstraints.structure_index`."""
        return model

    def sum_statistics(self, statistics: Sequence[Statistics]) -> Statistics:
        """Add the statistics of disjoint sets of rows, all computed at one model."""
        return jax.tree.map(lambda *leaves: jnp.stack(leaves).sum(0), *statistics)

    def bind_log_joint(self, models: Model) -> Partial:
        """Bind `compute_log_joint` to a batch of models, and to anything worth precomputing."""
        return Partial(self.compute_log_joint, models)

    def count_stored_values(self, num_components: int, dim: int) -> int:
        """Return the number of scalars in the leaves of one model."""
        return int(self.count_parameters(num_components, dim)) + 1

    def estimate_divergence_bytes(self, reference: Model) -> int:
        """Return the workspace of `make_divergence` per model."""
        return 4 * reference.num_components * count_bytes(reference)


@functools.singledispatch
def get_family(value: object) -> ComponentFamily:
    """Return the family of a `Mixture` or a `ParameterDistribution`, or of a batch of them."""
    raise TypeError(f"No component family is registered for {type(value).__name__}.")
