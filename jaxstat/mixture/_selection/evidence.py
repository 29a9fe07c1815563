"""A run of the sampler that extends itself until its estimate of the evidence has converged."""

from typing import cast

import jax
import jax.numpy as jnp
from jax import Array

from jaxstat._core.execution.compilation import open_precompiler
from jaxstat._core.numerics.double_word import DoubleWord
from jaxstat._core.pytree import format_repr, pytree, tree_concatenate
from jaxstat._core.tracing import is_concrete
from jaxstat._core.types import HostOrDeviceArray
from jaxstat.mcmc import ess, rhat
from jaxstat.mcmc._config import SamplingConfig
from jaxstat.mcmc._loop import advance_chains
from jaxstat.mcmc._state import get_draw_shapes
from jaxstat.mixture._data.dataset import Dataset
from jaxstat.mixture._gibbs.chains import build_sampler_state
from jaxstat.mixture._gibbs.target import PosteriorTarget
from jaxstat.mixture._model.capabilities import ConjugateDensity
from jaxstat.mixture._protocol import get_family
from jaxstat.mixture._selection.bridge_sampling import (
    BridgeSolution,
    LogImportanceRatios,
    compute_log_ratios,
    solve_bridge_equation,
)

# A run is extended until it has taken this many times the sweeps of its first stage.
MAX_LENGTH_FACTOR = 16
# Beyond either limit, the standard error is itself unreliable.
MAX_STANDARD_ERROR, MIN_OVERLAP = 0.3, 25

EVIDENCE_HINT = (
    "The chains disagree, or their draws overlap too little with the proposal. Increase "
    "log_evidence's thin and num_draws, or try fewer components or a simpler covariance."
)


@pytree
class Evidence:
    """The log marginal likelihood, summed over all labelings of the components.

    Attributes:
        value: the estimate, in nats.
        standard_error: from the variance between 16 groups of chains, and from rounding.
        converged: whether the chains agree and the standard error is reliable.
    """

    double_word_value: DoubleWord
    standard_error: Array
    converged: Array
    checksum: Array | None
    """The checksum of the observations. Evidences are comparable only if it is equal."""
    _public_fields = "value", "standard_error", "converged"

    @property
    def value(self) -> HostOrDeviceArray:
        """The estimate, as NumPy float64 if float32 would round it by too much."""
        return self.double_word_value.export(1e3 * self.standard_error)

    def __repr__(self) -> str:
        return format_repr(self, *self._public_fields)


class EvidenceEstimator:
    """An extensible run. `evidence` is its estimate, and `draws` are those of its latest stage.

    The `target_rhat` and `target_ess` of `config` apply to the log-likelihood of each stage.
    """

    def __init__(self, key: Array, target: PosteriorTarget, config: SamplingConfig) -> None:
        if not isinstance(family := get_family(target.broadcast_prior), ConjugateDensity):
            raise ValueError(f"The evidence requires conjugate densities, which {family} lacks.")
        chain_key, self.key = jax.random.split(key)
        self.target, self.config = target, config
        self.thin = self.total_thin = config.thin
        self.state = build_sampler_state(chain_key, target, None, config)
        with open_precompiler() as precompile:
            shapes = get_draw_shapes(self.state, config.num_draws).model
            arguments = target.dataset, target.broadcast_prior, config.executor.local
            precompile(compute_log_ratios, self.key, shapes, *arguments)
            self._sample_stage(config.num_warmup)
        self._update_evidence(None)

    def can_extend(self) -> bool:
        """Whether the estimate has not converged and the run is below its maximum length."""
        is_unconverged = is_concrete(self.evidence) and not self.evidence.converged
        return is_unconverged and self.total_thin < MAX_LENGTH_FACTOR * self.config.thin

    def extend(self) -> None:
        """Add a stage. If the chains have not mixed, double `thin` and discard earlier stages."""
        has_mixed = bool(self.has_mixed)
        self.thin *= 1 if has_mixed else 2
        self.total_thin += self.thin
        self._sample_stage(0)
        self._update_evidence(self.log_ratios if has_mixed else None)

    def compute_bound(self, num_errors: int) -> float:
        """Return the estimate plus `num_errors` standard errors."""
        value = float(self.evidence.double_word_value.to_numpy())
        return value + num_errors * float(self.evidence.standard_error)

    def _sample_stage(self, num_warmup: int) -> None:
        config = self.config
        output = advance_chains(
            self.state,
            config.executor,
            num_warmup=num_warmup,
            num_draws=config.num_draws,
            thin=self.thin,
        )
        self.state, self.draws = output.state, output.draws.model

    def _update_evidence(self, previous_ratios: LogImportanceRatios | None) -> None:
        target, config = self.target, self.config
        key = jax.random.fold_in(self.key, self.total_thin)
        log_ratios, log_likelihoods = compute_log_ratios(
            key, self.draws, target.dataset, target.broadcast_prior, config.executor.local
        )
        if previous_ratios is not None:
            log_ratios = tree_concatenate(previous_ratios, log_ratios, 1)
        self.log_ratios: LogImportanceRatios = log_ratios
        # Both diagnostics are NaN, and so pass, if the log-likelihoods round to one value.
        has_high_rhat = rhat(log_likelihoods) > cast(float, config.target_rhat)
        has_low_ess = ess(log_likelihoods) < cast(float, config.target_ess)
        self.has_mixed = ~(has_high_rhat | has_low_ess)
        solution = solve_bridge_equation(log_ratios)
        self.evidence: Evidence = _build_evidence(solution, self.has_mixed, target.dataset)


@jax.jit
def _build_evidence(solution: BridgeSolution, has_mixed: Array, dataset: Dataset) -> Evidence:
    value, standard_error = solution.log_evidence, solution.standard_error
    magnitude = jnp.abs(value.high) + dataset.total_weight * dataset.dim
    rounding_error = 4 * jnp.finfo(standard_error.dtype).eps * magnitude
    is_reliable = (standard_error < MAX_STANDARD_ERROR) & (solution.overlap > MIN_OVERLAP)
    return Evidence(
        double_word_value=value,
        standard_error=jnp.hypot(standard_error, rounding_error),
        converged=has_mixed & is_reliable & dataset.is_valid,
        checksum=dataset.compute_checksum(),
    )
