"""The result of `spline.gibbs`."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxstat._core.execution import Executor
from jaxstat._core.numerics import linalg
from jaxstat._core.numerics.double_word import DoubleWord
from jaxstat._core.pytree import pytree, static, tree_index
from jaxstat._core.types import ArrayLike, HostOrDeviceArray
from jaxstat._core.validation.input_schema import copy_schema
from jaxstat.mcmc._config import SamplingConfig
from jaxstat.mcmc._result import Run
from jaxstat.mcmc._state import SamplerState
from jaxstat.mcmc._summary import export_to_arviz
from jaxstat.spline._basis import BSpline
from jaxstat.spline._curve_distribution import NUM_CURVES, CurveDistribution, compute_basis_means
from jaxstat.spline._diagonalization import DiagonalizedModel
from jaxstat.spline._predictions import Predictions
from jaxstat.spline._reduction import ReducedLeastSquares
from jaxstat.spline._sweep import RawDraw

if TYPE_CHECKING:
    from xarray import DataTree


@pytree
class Draws:
    """The draws of `coefficients`, `tau` and `noise_variance`, as attributes or by name."""

    standardized_coefficients: Array
    log_taus: Array
    log_noise: Array
    """Standardized by `scale`, as `log_taus` is."""
    double_word_coefficients: DoubleWord
    scale: Array

    @property
    def coefficients(self) -> HostOrDeviceArray:
        """For each basis in order; the first basis includes the intercept."""
        return self.double_word_coefficients.export(self.scale[..., None])

    @property
    def tau(self) -> HostOrDeviceArray:
        """With a last axis for the terms of an additive model."""
        taus = linalg.export_variances(self.scale[..., None] * jnp.exp(self.log_taus / 2))
        return taus[..., 0] if taus.shape[-1] == 1 else taus

    @property
    def noise_variance(self) -> HostOrDeviceArray:
        """If it was specified per row, the geometric mean."""
        return linalg.export_variances(self.scale * jnp.exp(self.log_noise / 2))

    def __getitem__(self, name: str) -> HostOrDeviceArray:
        if name not in ("coefficients", "tau", "noise_variance"):
            raise KeyError(name)
        return getattr(self, name)

    def __repr__(self) -> str:
        return f"Draws(shape={np.shape(self.log_noise)})"


@pytree
class Posterior(Run, Predictions):
    """Draws of a spline from many chains, with the predictions of a fit.

    Means use every draw; standard deviations, intervals, samples and densities use up to 4,000.
    """

    bases: tuple[BSpline, ...]
    distribution: CurveDistribution
    is_single_response: bool = static()
    has_noise_variance: bool = static()

    def resume(self, num_draws: int) -> Self:
        """Return the run with `num_draws` more draws per chain, as if it had not stopped."""
        return copy_schema(super().resume(num_draws), self)

    def to_arviz(
        self,
        *,
        dims: Mapping[str, Sequence[str]] | None = None,
        coords: Mapping[str, ArrayLike] | None = None,
    ) -> "DataTree":
        """Return the draws and the data for ArviZ.

        Args:
            dims: the names of each variable's axes after chain and draw.
            coords: the labels along each named axis.
        """
        problem, groups = self._model.problem, {"posterior": self._get_variables()}
        if problem.source is None or problem.source.is_addressable:
            problem = problem.gather_rows()
            groups["observed_data"] = {"y": problem.responses.to_numpy()[0]}
            groups["constant_data"] = {"x": problem.rows.to_numpy().T}
        default_dims = {"coefficients": ["function"], "y": ["row"], "x": ["row", "column"]}
        if len(self.bases) > 1:
            default_dims["tau"] = ["column"]
        return export_to_arviz(groups, {**default_dims, **(dims or {})}, coords)

    __repr__ = Run.__repr__

    @property
    def _model(self) -> DiagonalizedModel:
        return self.sampler_state.data

    def _get_variables(self) -> dict[str, HostOrDeviceArray]:
        reduced = self._model.reduced
        fixed = {"coefficients": None, "tau": reduced.log_taus, "noise_variance": reduced.log_noise}
        return {name: self.draws[name] for name, value in fixed.items() if value is None}

    def _get_raw_draws(self) -> RawDraw:
        draws = self.draws
        return RawDraw(draws.standardized_coefficients, draws.log_taus, draws.log_noise)

    def _make_executor(self) -> Executor:
        return self.plan.executor.local

    def _get_monitored_variables(self) -> dict[str, HostOrDeviceArray]:
        model, draws = self._model, self._get_raw_draws()
        tau, noise_variance = _normalize_variances(
            draws.log_taus, draws.log_noise, model.diagnostics.is_identified
        )
        taus = {"tau": tau} if model.reduced.log_taus is None else {}
        return {"coefficients": draws.coefficients, **taus, "noise_variance": noise_variance}

    def _get_fixed_masks(self, variables: Mapping[str, HostOrDeviceArray]) -> dict[str, np.ndarray]:
        # The coefficients are exact normal draws, so only a constraint makes one constant.
        is_noise_fixed = self._model.reduced.log_noise is not None
        may_be_constant = {"coefficients": True, "tau": False, "noise_variance": is_noise_fixed}
        return {
            name: np.full(values.shape[2:], may_be_constant[name])
            for name, values in variables.items()
        }

    def _get_convergence_hint(self) -> str:
        return "A smaller num_basis or a fixed tau also helps."

    @classmethod
    def _postprocess(
        cls,
        state: SamplerState,
        raw_draws: RawDraw,
        config: SamplingConfig,
        reference: object = None,
        **fields: object,
    ) -> Self:
        problem = state.data.problem
        draws, distribution = _summarize_draws(
            state.data.reduced, raw_draws, problem.bases[0].num_basis
        )
        return super()._postprocess(
            state,
            draws,
            config,
            names=config.column_names,
            bases=problem.bases,
            distribution=distribution,
            is_single_response=problem.is_single_response,
            has_noise_variance=not problem.has_row_noise,
        )


@jax.jit
def _normalize_variances(
    log_taus: Array, log_noise: Array, is_identified: Array
) -> tuple[Array, Array]:
    """Return τ and the noise variance over their largest draws; NaN unless `is_identified`."""
    log_taus = log_taus[..., 0] if log_taus.shape[-1] == 1 else log_taus
    tau, noise_variance = (
        jnp.exp(logs - logs.max((0, 1), keepdims=True)) for logs in (log_taus, log_noise)
    )
    return tau, jnp.where(is_identified, noise_variance, jnp.nan)


@functools.partial(jax.jit, static_argnames="first_basis_size")
def _summarize_draws(
    reduced: ReducedLeastSquares, raw_draws: RawDraw, first_basis_size: int
) -> tuple[Draws, CurveDistribution]:
    coefficients, log_taus, log_noise = raw_draws
    pooled = coefficients.reshape(-1, coefficients.shape[-1])
    indices = np.linspace(0, len(pooled) - 1, min(len(pooled), NUM_CURVES)).astype(int)
    mean = pooled[0] + (pooled - pooled[:1]).mean(0)
    distribution = CurveDistribution(
        origin=reduced.origin,
        scale=reduced.scale,
        mean=mean,
        factor=(pooled[indices] - mean[None]).T / math.sqrt(len(indices)),
        noise_std=jnp.exp(log_noise.ravel()[indices] / 2),
        basis_means=compute_basis_means(reduced.statistics.gram, first_basis_size),
        is_sampled=True,
    )
    double_word = distribution.unstandardize_coefficients(coefficients, first_basis_size)
    scale = jnp.full_like(log_noise, reduced.scale)
    return Draws(coefficients, log_taus, log_noise, double_word, scale), tree_index(
        distribution, None
    )
