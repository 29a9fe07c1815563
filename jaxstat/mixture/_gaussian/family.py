"""`GaussianFamily`: the component protocol and all its capabilities, for Gaussian components."""

import dataclasses
from collections.abc import Sequence
from typing import cast

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from jaxstat._core.numerics import linalg
from jaxstat._core.numerics.double_word import DoubleWord
from jaxstat._core.pytree import replace
from jaxstat.mixture._data.dataset import Dataset
from jaxstat.mixture._gaussian import (
    births,
    block_kernel,
    conjugate,
    degeneracy,
    divergence,
    fixed_parameters,
    kernels,
    split_merge,
    submodels,
    variance_floors,
)
from jaxstat.mixture._gaussian.conjugate import Conditional
from jaxstat.mixture._gaussian.coordinates import (
    GaussianFlatCoordinates,
    GaussianLocalCoordinates,
    make_whitening_transform,
)
from jaxstat.mixture._gaussian.covariance_structures import (
    CovarianceStructure,
    evaluate_for_structure,
    get_structure,
)
from jaxstat.mixture._gaussian.density import evaluate_components, whiten_rows
from jaxstat.mixture._gaussian.distribution import GaussianMixture, construct_mixture
from jaxstat.mixture._gaussian.features import unpack_sums
from jaxstat.mixture._gaussian.statistics import Statistics
from jaxstat.mixture._model.capabilities import (
    ConjugateDensity,
    FixableParameters,
    FusedKernels,
    JumpCosts,
    KernelCost,
    PassOptions,
    RegularizedEstimation,
    SplitMergeMoves,
)
from jaxstat.mixture._model.constraints import ModelConstraints
from jaxstat.mixture._model.speculation import is_speculative
from jaxstat.mixture._protocol import ComponentFamily, get_family


@dataclasses.dataclass(frozen=True)
class GaussianFamily(
    ComponentFamily[GaussianMixture, Statistics, Conditional],
    FusedKernels[GaussianMixture],
    RegularizedEstimation[GaussianMixture, Statistics],
    FixableParameters[GaussianMixture, Conditional],
    ConjugateDensity[GaussianMixture, Conditional],
    SplitMergeMoves[GaussianMixture],
):
    """Gaussian components with the covariance structure named `covariance`."""

    covariance: str

    parameter_fields = {  # noqa: RUF012
        "weights": "log_weights",
        "means": "locations",
        "covariances": "cholesky_factors",
    }

    @property
    def structure(self) -> CovarianceStructure:
        return get_structure(self.covariance)

    # ComponentFamily

    make_coordinates = staticmethod(GaussianLocalCoordinates)
    make_divergence = staticmethod(divergence.make_divergence)
    estimate_divergence_bytes = staticmethod(divergence.estimate_divergence_bytes)
    average_models = staticmethod(divergence.average_models)
    project_model = staticmethod(submodels.project_model)

    def compute_log_joint(
        self,
        model: GaussianMixture,
        rows: DoubleWord,
        observed_mask: Array | None = None,
        max_missing: int = 0,
        whitening: Array | None = None,
    ) -> Array:
        return evaluate_components(model, rows, observed_mask, max_missing, whitening)[0]

    def bind_log_joint(self, models: GaussianMixture) -> Partial:
        whitening = linalg.inverse(models.cholesky_factors)
        return Partial(self.compute_log_joint, models, whitening=whitening)

    def accumulate_statistics(
        self, model: GaussianMixture, rows: DoubleWord, responsibilities: Array
    ) -> Statistics:
        transform, is_dense = make_whitening_transform(model), self.structure.is_dense
        whitened = whiten_rows(model.locations, transform.whitening, rows)
        sums = kernels.sum_moments(responsibilities, whitened, is_dense)
        return Statistics(*unpack_sums(sums, model.dim, is_dense), transform, self.covariance)

    def sum_statistics(self, statistics: Sequence[Statistics]) -> Statistics:
        # The transform depends on the model alone, so the moments add without conversion.
        return replace(super().sum_statistics(statistics), transform=statistics[0].transform)

    def update_posterior(
        self, prior: Conditional | None, statistics: Statistics, dataset: Dataset
    ) -> Conditional:
        return conjugate.compute_posterior(prior, statistics, may_fail=is_speculative(dataset))

    def compute_log_prior(self, prior: Conditional, model: GaussianMixture) -> Array:
        return self.compute_log_density(prior, model) + conjugate.compute_log_measure(model)

    def initialize_model(
        self, log_weights: Array, seed_rows: DoubleWord, residual_std: Array, dataset: Dataset
    ) -> GaussianMixture:
        column_std = jnp.where(dataset.is_constant, dataset.ridge_std, residual_std)
        factors = self.structure.project_factors(column_std[:, None], len(log_weights), dataset.dim)
        return construct_mixture(log_weights, seed_rows, factors, self.covariance)

    def get_sort_keys(self, model: GaussianMixture) -> list[Array]:
        return jax.tree.leaves(model.locations[:, 0])[::-1]

    def count_parameters(
        self,
        num_components: int | Array,
        dim: int,
        fixed_names: tuple[str, ...] = (),
        structure_index: int | Array | None = None,
    ) -> int | Array:
        def count(structure: CovarianceStructure) -> int | Array:
            return structure.count_parameters(num_components, dim, fixed_names)

        return evaluate_for_structure(count, self.structure, structure_index)

    def count_stored_values(self, num_components: int, dim: int) -> int:
        return self.structure.count_stored_values(num_components, dim)

    # FusedKernels

    make_kernel = staticmethod(block_kernel.GaussianBlockKernel)
    compute_max_cancellation = staticmethod(block_kernel.compute_max_cancellation)
    precompute_features = staticmethod(block_kernel.precompute_features)

    def get_kernel_cost(
        self, model: GaussianMixture, dataset: Dataset, options: PassOptions
    ) -> KernelCost:
        choice = kernels.select_kernel(model, dataset, options)
        return KernelCost(choice.block_size, choice.workspace_bytes)

    def get_missing_levels(self) -> tuple[int, ...]:
        return (0, 1, 2, 4) if self.structure.is_dense else (0,)

    def has_speculative_kernel(
        self, model: GaussianMixture, dataset: Dataset, options: PassOptions
    ) -> bool:
        has_product = kernels.select_kernel(model, dataset, options).product is not None
        return has_product and not dataset.max_missing_per_row

    # RegularizedEstimation

    detect_degeneracy = staticmethod(degeneracy.detect_degeneracy)
    find_unobserved_components = staticmethod(degeneracy.find_unobserved_components)
    reset_degenerate_components = staticmethod(degeneracy.reset_degenerate_components)

    def update_regularized_posterior(
        self,
        model: GaussianMixture,
        statistics: Statistics,
        dataset: Dataset,
        constraints: ModelConstraints,
    ) -> Conditional:
        statistics = submodels.project_statistics(statistics, model, constraints)
        statistics = variance_floors.regularize_statistics(statistics, model, dataset, constraints)
        floors = variance_floors.compute_floors(model, dataset, constraints)
        prior = cast(Conditional | None, constraints.prior)
        return conjugate.compute_posterior(
            prior, statistics, floors, may_fail=is_speculative(dataset)
        )

    # FixableParameters

    condition_on_fixed = staticmethod(fixed_parameters.condition_on_fixed)
    sample_given_fixed = staticmethod(fixed_parameters.sample_given_fixed)
    align_starts = staticmethod(fixed_parameters.align_starts)

    # ConjugateDensity

    make_log_kernel = staticmethod(conjugate.make_log_kernel)
    compute_log_normalizer = staticmethod(conjugate.compute_log_normalizer)
    make_flat_coordinates = staticmethod(GaussianFlatCoordinates)

    def estimate_jump_costs(self, model: GaussianMixture, num_rows: int) -> JumpCosts:
        """Return nanoseconds per chain, from a fit to timings on a CPU."""
        num_components, dim = model.num_components, model.dim
        num_columns = model.cholesky_factors.shape[-1]
        row_cost = 1 + num_components * (0.5 + dim * (num_columns + 3) / 160)
        return JumpCosts(
            sweep=700 + num_components * (100 + 10 * dim * num_columns) + num_rows * row_cost,
            proposal=num_components**2 * (20 + 25 * dim + dim * num_columns**2 / 12),
        )

    # SplitMergeMoves

    merge_components = staticmethod(split_merge.merge_components)
    compute_split_scores = staticmethod(split_merge.compute_excess_kurtosis)
    restore_shared_parameters = staticmethod(split_merge.restore_shared_parameters)
    propose_births = staticmethod(births.propose_births)

    def split_component(
        self, component: GaussianMixture, dataset: Dataset
    ) -> tuple[GaussianMixture, GaussianMixture]:
        return split_merge.split_component(component, dataset.iqr)


@get_family.register
def _get_gaussian_family(value: GaussianMixture | Conditional) -> GaussianFamily:
    return GaussianFamily(value.covariance)
