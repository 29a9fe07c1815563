"""The draws of a mixture's posterior, and the predictions that follow from them."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxstat._core.execution.memory import check_device_memory
from jaxstat._core.numerics.sorting import compute_quantiles
from jaxstat._core.pytree import pytree, replace, tree_index
from jaxstat._core.table import Table
from jaxstat._core.tracing import get_float_dtype
from jaxstat._core.types import ArrayLike, DataLike, HostOrDeviceArray
from jaxstat._core.validation.arguments import require_key, validate_integer
from jaxstat._core.validation.arrays import validate_level
from jaxstat._core.validation.input_schema import copy_schema, remove_schema, set_schema
from jaxstat.mcmc._config import SamplingConfig
from jaxstat.mcmc._result import Run
from jaxstat.mcmc._state import SamplerState
from jaxstat.mixture._api import posterior_variables
from jaxstat.mixture._api.prior import Prior
from jaxstat.mixture._gaussian.conditioning import impute_rows
from jaxstat.mixture._gaussian.conversion import merge_mixtures
from jaxstat.mixture._gaussian.distribution import GaussianMixture
from jaxstat.mixture._gaussian.redundancy import Redundancy
from jaxstat.mixture._gibbs.relabeling import fit_sorted_reference, relabel_draws, subsample_draws
from jaxstat.mixture._gibbs.target import PosteriorTarget
from jaxstat.mixture._gibbs.transition import GibbsDraw
from jaxstat.mixture._model.prediction import evaluate_rows, find_most_probable

if TYPE_CHECKING:
    from xarray import DataTree

NUM_PREDICTIVE_DRAWS = 4000


@pytree
class Posterior(Run):
    """Draws of a mixture from many chains.

    In the predictive methods, `x` and `missing` are as in `GaussianMixture.log_prob`, and
    `num_draws` is the maximum number of evenly spaced draws to average over.

    Attributes:
        draws: a `GaussianMixture` with leading chain and draw axes. Its components are relabeled
            to correspond between draws, and sorted by the mean of the first column.
        num_occupied: `(chain, draw)`: the number of components to which rows were assigned.
    """

    num_occupied: Array

    @property
    def prior(self) -> Prior:
        """The prior of the run."""
        prior, redundancy = self._target.prior, self._target.redundancy
        return prior if redundancy is None else redundancy.restore_prior(prior)

    def resume(self, num_draws: int) -> "Posterior":
        """Return the run with `num_draws` more draws per chain, equal to an uninterrupted one."""
        resumed = super().resume(num_draws)
        return replace(resumed, draws=copy_schema(resumed.draws, self.draws))

    def log_prob(
        self, x: DataLike, *, num_draws: int = NUM_PREDICTIVE_DRAWS, missing: bool | None = None
    ) -> Array:
        """Return the log posterior predictive density of each row, `(N,)`.

        Args:
            x: `(N, D)` rows, or a frame with the fitted columns.
            num_draws: the maximum number of draws to average over.
            missing: whether NaN marks missing values; under `jit` it must be set for that.

        Raises:
            ValueError: if `x` has other columns than the model, or invalid values.
        """
        return self._evaluate_rows(_compute_log_predictive, x, num_draws, missing)

    def responsibilities(
        self, x: DataLike, *, num_draws: int = NUM_PREDICTIVE_DRAWS, missing: bool | None = None
    ) -> Array:
        """Return the posterior mean of each row's responsibilities, `(N, K)`.

        Args:
            x: `(N, D)` rows, or a frame with the fitted columns.
            num_draws: the maximum number of draws to average over.
            missing: whether NaN marks missing values; under `jit` it must be set for that.

        Raises:
            ValueError: if `x` has other columns than the model, or invalid values.
        """
        return self._evaluate_rows(_average_responsibilities, x, num_draws, missing).mT

    def predict(
        self, x: DataLike, *, num_draws: int = NUM_PREDICTIVE_DRAWS, missing: bool | None = None
    ) -> Array:
        """Return the most probable component of each row, `(N,)`.

        Args:
            x: `(N, D)` rows, or a frame with the fitted columns.
            num_draws: the maximum number of draws to average over.
            missing: whether NaN marks missing values; under `jit` it must be set for that.

        Raises:
            ValueError: if `x` has other columns than the model, or invalid values.
        """
        return find_most_probable(self.responsibilities(x, num_draws=num_draws, missing=missing).T)

    def impute(self, x: DataLike, *, num_draws: int = NUM_PREDICTIVE_DRAWS) -> HostOrDeviceArray:
        """Return `x` with each NaN replaced by the posterior mean of its conditional mean.

        Args:
            x: `(N, D)` rows, or a frame with the fitted columns.
            num_draws: the maximum number of draws to average over.

        Raises:
            ValueError: if `x` has other columns than the model, or invalid values.
        """
        draws = self._subsample_draws(num_draws)
        return impute_rows(draws, x, True, True, self.plan.executor.memory_budget)

    @require_key
    def sample(
        self, key: Array, num_samples: int, *, num_draws: int = NUM_PREDICTIVE_DRAWS
    ) -> HostOrDeviceArray:
        """Return `(num_samples, D)` rows from the posterior predictive distribution."""
        predictive = merge_mixtures([self._subsample_draws(num_draws)], jnp.zeros(1))
        return predictive.sample(key, num_samples)

    def density_interval(
        self,
        x: DataLike,
        level: float = 0.95,
        *,
        num_draws: int = NUM_PREDICTIVE_DRAWS,
        missing: bool | None = None,
    ) -> tuple[Array, Array]:
        """Return the lower and upper limits of a central credible interval for the densities.

        Args:
            x: `(N, D)` rows, or a frame with the fitted columns.
            level: the interval's probability.
            num_draws: the maximum number of draws to average over.
            missing: whether NaN marks missing values; under `jit` it must be set for that.

        Raises:
            ValueError: if `x` has other columns than the model, or invalid values.
        """
        tail = jnp.asarray((np.float64(1) - validate_level(level)) / 2, get_float_dtype())
        lower, upper = self._evaluate_rows(_compute_density_limits, x, num_draws, missing, (tail,))
        return lower, upper

    def coclustering(
        self, x: DataLike, *, num_draws: int = 1000, missing: bool | None = None
    ) -> Array:
        """Return `(N, N)` probabilities that two rows belong to the same component.

        Args:
            x: `(N, D)` rows, or a frame with the fitted columns.
            num_draws: the maximum number of draws to average over.
            missing: whether NaN marks missing values; under `jit` it must be set for that.

        Raises:
            ValueError: if `x` has other columns than the model, or invalid values.
        """
        num_rows = (np.shape(x) or (1,))[0]
        required_bytes = 3 * num_rows**2 * get_float_dtype().itemsize
        description = f"The pairs of {num_rows:,} rows"
        check_device_memory(required_bytes, description, "Use fewer rows.", self.draws)
        draws = self._subsample_draws(num_draws)
        return _compute_coclustering(draws.responsibilities(x, missing=missing))

    def summary(self, var_names: str | Sequence[str] | None = None) -> Table:
        """Return means, 95% intervals and diagnostics, with a data frame's column names."""
        table, column_names = super().summary(var_names), self.plan.column_names
        if not column_names:
            return table
        rows = (posterior_variables.insert_column_names(row, column_names) for row in table.rows)
        return dataclasses.replace(table, rows=tuple(rows))

    def to_arviz(
        self,
        *,
        log_likelihood: bool = False,
        thin: int = 1,
        dims: Mapping[str, Sequence[str]] | None = None,
        coords: Mapping[str, ArrayLike] | None = None,
    ) -> "DataTree":
        """Return the draws and the observed rows as ArviZ data.

        Args:
            log_likelihood: whether to add each row's log density per draw, which `az.loo` needs.
            thin: the interval between exported draws.
            dims, coords: dimension names and coordinates that replace or extend the defaults.

        Raises:
            ValueError: if the result would exceed the device's memory.
        """
        stride = validate_integer("thin", thin)
        draws = tree_index(GibbsDraw(self.draws, self.num_occupied), np.s_[:, ::stride])
        return posterior_variables.export_posterior(
            draws, self._target, self.plan.column_names, log_likelihood, dims or {}, coords or {}
        )

    __repr__ = Run.__repr__

    @property
    def _target(self) -> PosteriorTarget[Prior, Redundancy]:
        return self.sampler_state.data

    def _subsample_draws(self, num_draws: int) -> GaussianMixture:
        num_draws = validate_integer("num_draws", num_draws)
        subsample = _subsample_compiled(remove_schema(self.draws), num_draws)
        return set_schema(subsample, self.plan.column_names, self.draws.requires_float64)

    def _evaluate_rows(
        self,
        reduce: Callable[..., Array],
        x: DataLike,
        num_draws: int,
        missing: bool | None,
        reduce_args: tuple[Array, ...] = (),
    ) -> Array:
        draws, memory_budget = self._subsample_draws(num_draws), self.plan.executor.memory_budget
        return evaluate_rows(reduce, draws, x, missing, reduce_args, memory_budget)

    # `Run` documents the methods below.

    @classmethod
    def _postprocess(
        cls,
        state: SamplerState,
        raw_draws: GibbsDraw,
        config: SamplingConfig,
        reference: GaussianMixture | None = None,
        **fields: object,
    ) -> "Posterior":
        target = state.data
        classes = target.get_exchangeability_classes(raw_draws.model)
        draws = relabel_draws(raw_draws.model, classes, config.executor.local, reference)
        if target.redundancy is not None:
            draws = target.redundancy.restore_model(draws)
        draws = set_schema(draws, config.column_names)
        return super()._postprocess(state, draws, config, num_occupied=raw_draws.num_occupied)

    @classmethod
    def _compute_reference(
        cls, state: SamplerState, raw_draws: GibbsDraw, config: SamplingConfig
    ) -> GaussianMixture:
        classes = state.data.get_exchangeability_classes(raw_draws.model)
        return fit_sorted_reference(raw_draws.model, classes, config.executor.local)

    def _get_raw_draws(self) -> GibbsDraw:
        draws, redundancy = remove_schema(self.draws), self._target.redundancy
        retained = draws if redundancy is None else redundancy.select_retained(draws)
        return GibbsDraw(retained, self.num_occupied)

    def _get_variables(self) -> dict[str, HostOrDeviceArray]:
        return posterior_variables.get_parameters(self.draws)

    def _get_monitored_variables(self) -> dict[str, HostOrDeviceArray]:
        draws, dataset = self._get_raw_draws().model, self._target.dataset.drop_rows()
        return posterior_variables.standardize_parameters(draws, dataset)

    def _get_element_names(self, name: str, shape: tuple[int, ...]) -> list[str]:
        if name == "weights" or self.online_moments is not None:
            return super()._get_element_names(name, shape)
        draws, redundancy = self._get_raw_draws().model, self._target.redundancy
        return posterior_variables.get_standardized_names(name, draws, redundancy)

    def _get_fixed_masks(self, variables: Mapping[str, HostOrDeviceArray]) -> dict[str, np.ndarray]:
        return posterior_variables.get_fixed_masks(variables, self.draws, self._target)

    def _get_convergence_hint(self) -> str:
        if self._target.fixed is not None:
            return "With fixed parameters, chains do not jump between modes: select one with start."
        hint = "Overlapping or superfluous components mix slowly, so also try fewer components"
        if self.sampler_state.chain_states.proposal_pool is None:
            hint += ", and omit start, which disables the jumps between modes"
        return f"{hint}."


_subsample_compiled = jax.jit(subsample_draws, static_argnums=1)

# The next three functions reduce `(draw, K, N)` log joint densities.


def _compute_log_predictive(log_joints: Array) -> Array:
    return jax.nn.logsumexp(log_joints, (0, 1)) - math.log(len(log_joints))


def _average_responsibilities(log_joints: Array) -> Array:
    return jax.nn.softmax(log_joints, 1).mean(0)


def _compute_density_limits(log_joints: Array, tail: Array) -> Array:
    return compute_quantiles(jnp.exp(jax.nn.logsumexp(log_joints, 1)), jnp.stack([tail, 1 - tail]))


@jax.jit
def _compute_coclustering(responsibilities: Array) -> Array:
    """`responsibilities` has the shape `(draw, N, K)`."""
    sums = jnp.einsum("sik,sjk->ij", responsibilities, responsibilities, precision="highest")
    return jnp.where(jnp.eye(len(sums), dtype=bool), 1, sums / len(responsibilities))
