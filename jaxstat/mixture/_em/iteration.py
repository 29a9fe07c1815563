"""The E-step and the M-step, for any component family."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxstat._core.pytree import pytree, static
from jaxstat.mixture._data.dataset import Dataset
from jaxstat.mixture._model.constraints import ModelConstraints
from jaxstat.mixture._model.expectation import compute_expected_statistics, compute_max_cancellation
from jaxstat.mixture._model.update import compute_log_prior, estimate_parameters
from jaxstat.mixture._protocol import Mixture, SufficientStatistics

# The default tolerance on the total objective, in nats.
TOLERANCE_PER_ROW, MAX_DEFAULT_TOLERANCE = 1e-9, 1e-3


class Expectation(NamedTuple):
    """The result of an E-step."""

    statistics: SufficientStatistics
    log_likelihood: Array


def run_e_step(
    model: Mixture, dataset: Dataset, step_resolution: Array, *, is_unbatched: bool = False
) -> Expectation:
    """Return the expected sufficient statistics under `model`, and its log-likelihood.

    Args:
        step_resolution: the shortest step, in nats per row, that rounding error must not hide. A
            large value allows a faster kernel.
        is_unbatched: whether no other model takes this step in the same `vmap`.
    """
    max_cancellation = compute_max_cancellation(model, dataset, step_resolution, is_unbatched)
    statistics, log_likelihood = compute_expected_statistics(
        model, dataset, max_cancellation=max_cancellation
    )
    return Expectation(statistics, log_likelihood.rounded())


def run_m_step(
    model: Mixture,
    statistics: SufficientStatistics,
    dataset: Dataset,
    constraints: ModelConstraints,
) -> Mixture:
    """Return the mixture that maximizes the expected complete-data objective."""
    return constraints.apply(estimate_parameters(model, statistics, dataset, constraints))


def compute_objective(
    model: Mixture, log_likelihood: Array, constraints: ModelConstraints
) -> Array:
    """Return the quantity that EM increases: the log-likelihood, plus the log prior if any."""
    return log_likelihood + compute_log_prior(model, constraints.prior)


@pytree
class EMProblem:
    """The inputs of a step function that are the same in every step."""

    dataset: Dataset
    constraints: ModelConstraints
    tolerance: ArrayLike | None
    max_steps: ArrayLike
    is_unbatched: bool = static(default=True)
    """Whether one model takes its steps at a time."""
    has_fixed_num_steps: bool = static(default=False)
    """Whether exactly `max_steps` steps are taken, whatever the tolerance."""

    def get_tolerance(self) -> Array:
        """Return the gap to the maximum, in nats, at which EM has converged."""
        if self.tolerance is not None:
            return jnp.asarray(self.tolerance)
        num_rows = self.dataset.effective_num_rows
        return jnp.minimum(TOLERANCE_PER_ROW * num_rows, MAX_DEFAULT_TOLERANCE)

    def get_tolerance_per_row(self) -> Array:
        return self.get_tolerance() / self.dataset.effective_num_rows
