"""Optional base classes of a `ComponentFamily`. Algorithms test for them with `isinstance`."""

import abc
from collections.abc import Callable
from typing import NamedTuple, Protocol, runtime_checkable

from jax import Array
from jax.typing import ArrayLike
from jaxtyping import PyTree

from jaxstat._core.numerics.double_word import DoubleWord
from jaxstat._core.pytree import pytree
from jaxstat.mixture._data.dataset import Dataset
from jaxstat.mixture._model.assignment import Assigner
from jaxstat.mixture._model.constraints import FixedParameters, ModelConstraints
from jaxstat.mixture._protocol import Mixture, ParameterDistribution, SufficientStatistics


class PassOptions(NamedTuple):
    """The properties of a pass over the data that determine its kernel."""

    is_batched: bool
    """Whether thousands of models may pass over each block together."""
    is_sampling: bool = False
    needs_statistics: bool = True
    """False if only the log-likelihood is used."""


class KernelCost(NamedTuple):
    block_size: int
    """Rows per block. It is independent of the number of chains, so their random numbers are."""
    workspace_bytes: int
    """An upper estimate of the memory of one model's pass."""


class BlockSums(NamedTuple):
    """The sums over one block of rows. A pass adds them leaf by leaf."""

    statistics: PyTree
    log_likelihood: Array | DoubleWord
    incomplete_statistics: PyTree = None
    """The sums of rows with missing values, if the kernel keeps them separate."""


@runtime_checkable
class BlockKernel(Protocol):
    """The computation on each block of rows, for one model."""

    block_size: int
    is_unrolled: bool
    """The setting of `Assigner.is_unrolled`."""

    def accumulate(
        self,
        rows: DoubleWord,
        assigner: Assigner,
        observed_mask: Array | None,
        max_missing: int,
        imputation_key: Array | None,
    ) -> BlockSums:
        """Assign `rows` and sum their statistics. With a key, missing values are sampled."""

    def build_statistics(self, totals: BlockSums) -> SufficientStatistics:
        """Convert the totals over all blocks, whose leaves are `DoubleWord`s."""


class FusedKernels[Model: Mixture](abc.ABC):
    """Kernels that fuse the density, the assignment and the sums, and accept missing values."""

    @abc.abstractmethod
    def make_kernel(
        self,
        model: Model,
        dataset: Dataset,
        options: PassOptions,
        max_cancellation: ArrayLike | None,
    ) -> BlockKernel:
        """Return the fastest kernel that magnifies rounding errors by under `max_cancellation`."""

    @abc.abstractmethod
    def get_kernel_cost(self, model: Model, dataset: Dataset, options: PassOptions) -> KernelCost:
        """Return the block size and the workspace of `make_kernel`."""

    @abc.abstractmethod
    def get_missing_levels(self) -> tuple[int, ...]:
        """Return the bounds on missing values per row that are worth a kernel of their own."""

    @abc.abstractmethod
    def compute_max_cancellation(
        self, model: Model, dataset: Dataset, step_resolution: Array, is_unbatched: bool
    ) -> Array | None:
        """See `expectation.compute_max_cancellation`."""

    @abc.abstractmethod
    def has_speculative_kernel(self, model: Model, dataset: Dataset, options: PassOptions) -> bool:
        """Return whether a GPU has a faster kernel that returns NaN where it is inaccurate."""

    @abc.abstractmethod
    def precompute_features(
        self, model: Model, dataset: Dataset, options: PassOptions, memory_budget: int
    ) -> Array | None:
        """Return that kernel's loop-invariant input, or None if it exceeds `memory_budget`."""


@pytree
class DegeneracyReport:
    """The diagnosis of each component of a fit."""

    is_floored: Array
    """`(K,)`: whether a variance is at its lower bound, because the rows do not span the space."""
    is_spurious: Array
    """`(K,)`: whether it is floored, empty or a random alignment, among other components' rows."""
    variance_floor_gain: Array
    """The log-likelihood per row that is due to the lower bounds, or to a grid's spacing."""

    @property
    def is_collapsed(self) -> Array:
        return self.is_floored | self.is_spurious


class RegularizedEstimation[Model: Mixture, Statistics: SufficientStatistics](abc.ABC):
    """Lower bounds and diagnostics for a family whose likelihood is unbounded."""

    @abc.abstractmethod
    def update_regularized_posterior(
        self, model: Model, statistics: Statistics, dataset: Dataset, constraints: ModelConstraints
    ) -> ParameterDistribution:
        """Return the posterior whose mode is the M-step from `model`, within the lower bounds."""

    @abc.abstractmethod
    def detect_degeneracy(
        self, model: Model, dataset: Dataset, constraints: ModelConstraints
    ) -> DegeneracyReport:
        """Diagnose the components of a fit."""

    @abc.abstractmethod
    def find_unobserved_components(
        self, model: Model, dataset: Dataset, constraints: ModelConstraints
    ) -> Array:
        """Return which components have too few observed values to be estimated."""

    @abc.abstractmethod
    def reset_degenerate_components(
        self, model: Model, subsample: Dataset, constraints: ModelConstraints
    ) -> Model:
        """Widen the components that have too few rows in `subsample`."""


class FixableParameters[Model: Mixture, Distribution: ParameterDistribution](abc.ABC):
    """Updates given fixed parameters. They are needed unless the parameters are independent."""

    @abc.abstractmethod
    def condition_on_fixed(self, posterior: Distribution, fixed: FixedParameters) -> Distribution:
        """Return a distribution whose mode maximizes `posterior` given `fixed`."""

    @abc.abstractmethod
    def sample_given_fixed(
        self, key: Array, posterior: Distribution, fixed: FixedParameters
    ) -> Model:
        """Sample the other parameters from `posterior`, given `fixed`."""

    @abc.abstractmethod
    def align_starts(self, starts: Model, dataset: Dataset, fixed: FixedParameters) -> Model:
        """Permute the components of each start to match `fixed`."""


class JumpCosts(NamedTuple):
    """Times per chain, in any common unit."""

    sweep: float
    proposal: float
    """The time to evaluate the density of one proposal distribution."""


@runtime_checkable
class FlatCoordinates[Model: Mixture](Protocol):
    """A bijection between mixtures and vectors, in which inactive components are zero."""

    def get_free_mask(self) -> Array:
        """Return which coordinates belong to active components."""

    def encode(self, model: Model) -> tuple[Array, Array]:
        """Return the coordinates, and the log density there of `compute_log_density`'s measure."""

    def decode(self, point: Array) -> Model:
        """Return the mixture at `point`."""


class ConjugateDensity[Model: Mixture, Distribution: ParameterDistribution](abc.ABC):
    """The normalized density of a `ParameterDistribution`, for mode jumps and the evidence."""

    @abc.abstractmethod
    def make_log_kernel(self, distribution: Distribution, model: Model) -> Callable[..., Array]:
        """Return the function from component indices of `distribution` to log density terms.

        The terms are those of each of `model`'s components. Without an argument, the function
        pairs components of equal index.
        """

    @abc.abstractmethod
    def compute_log_normalizer(self, distribution: Distribution) -> Array:
        """Return the constant that completes the sum of `make_log_kernel`'s terms."""

    @abc.abstractmethod
    def estimate_jump_costs(self, model: Model, num_rows: int) -> JumpCosts:
        """Return the costs that set the frequency of mode jumps."""

    @abc.abstractmethod
    def make_flat_coordinates(self, reference: Model, is_active: Array) -> FlatCoordinates[Model]:
        """Return the coordinates of bridge sampling's Gaussian proposal."""

    def compute_log_density(self, distribution: Distribution, model: Model) -> Array:
        """Return the log density of `model`, relative to one measure for all distributions."""
        log_kernel = self.make_log_kernel(distribution, model)
        return log_kernel().sum() + self.compute_log_normalizer(distribution)


@pytree
class Births[Model: Mixture]:
    """Proposed components on a leading axis, by decreasing gain."""

    components: Model
    gains: Array
    """The log-likelihood ratio in favor of each."""


class SplitMergeMoves[Model: Mixture](abc.ABC):
    """The moves that improve a fit. A component is a model without its component axis."""

    @abc.abstractmethod
    def merge_components(
        self, model: Model, merge_targets: Array, constraints: ModelConstraints
    ) -> Model:
        """Return the model whose component `k` is the merger of `k` and `partners[k]`."""

    @abc.abstractmethod
    def compute_split_scores(
        self, model: Model, log_joint: Array, weighted_responsibilities: Array
    ) -> Array:
        """Return a nonnegative measure of each component's lack of fit."""

    @abc.abstractmethod
    def split_component(self, component: Model, dataset: Dataset) -> tuple[Model, Model]:
        """Return two components that together approximate `component`."""

    @abc.abstractmethod
    def propose_births(
        self, model: Model, dataset: Dataset, constraints: ModelConstraints
    ) -> Births[Model]:
        """Return new components where the rows are denser than `model` predicts."""

    @abc.abstractmethod
    def restore_shared_parameters(
        self, moved: Model, model: Model, constraints: ModelConstraints
    ) -> Model:
        """Return `moved` with the parameters that all components share taken from `model`."""
