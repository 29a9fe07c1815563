"""The result of EM, and its warnings."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxstat._core.pytree import format_repr, pytree
from jaxstat._core.table import Table, TableMixin
from jaxstat._core.tracing import is_concrete
from jaxstat._core.validation.arguments import warn_convergence
from jaxstat.mixture._data.dataset import Dataset
from jaxstat.mixture._em.iteration import compute_objective
from jaxstat.mixture._model.constraints import ModelConstraints
from jaxstat.mixture._model.degeneracy import detect_degeneracy, find_unobserved_components
from jaxstat.mixture._model.expectation import compute_log_likelihood
from jaxstat.mixture._protocol import Mixture


@pytree
class Fit[ModelType: Mixture](TableMixin):
    """A fitted mixture, with its convergence and degeneracy diagnostics."""

    model: ModelType
    log_likelihood: Array
    """The weighted sum over the rows."""
    bic: Array
    """The Bayesian information criterion. Lower is better."""
    num_steps: Array
    converged: Array
    collapsed: Array
    """`(K,)`: whether a component is empty, at a variance floor, or a spurious cluster."""
    padded_trace: Array
    checksum: Array | None
    """The checksum of the observations. Fits are comparable only if theirs are equal."""
    _public_fields = "model", "log_likelihood", "bic", "num_steps", "converged", "collapsed"

    @property
    def trace(self) -> Array:
        """The objective after each step: the log-likelihood, plus the log prior if there is one.

        Under `jit` or `vmap` it has `max_steps` entries and repeats the last value.
        """
        if not is_concrete(self.padded_trace, self.num_steps) or self.num_steps.ndim:
            return self.padded_trace
        return jnp.asarray(np.asarray(self.padded_trace)[: int(self.num_steps)])

    @property
    def table(self) -> Table:
        """The model's table, with a column for `collapsed`."""
        table = self.model.table
        columns = table.columns | {"collapsed": np.asarray(self.collapsed)}
        return Table(table.rows, columns, table.formats | {"collapsed": ""})

    def _is_unbatched(self) -> bool:
        return not self.bic.ndim

    def _get_caption(self) -> str:
        return format_repr(self, "log_likelihood", "bic", "num_steps", "converged")

    def __repr__(self) -> str:
        fields = [f"{name}={getattr(self, name)!s}" for name in self._public_fields[1:]]
        return f"Fit({self.model}, {', '.join(fields)})"


def build_fit(
    model: Mixture,
    dataset: Dataset,
    constraints: ModelConstraints,
    *,
    objectives: Array,
    num_steps: Array,
    has_converged: Array,
) -> Fit:
    """Evaluate and diagnose `model`, given the objective before each step that led to it."""
    # A fast kernel may have biased the earlier objectives by 1e-6 per row, but not this value.
    log_likelihood = compute_log_likelihood(model, dataset).rounded()
    final_objective = compute_objective(model, log_likelihood, constraints)
    is_recorded = jnp.arange(len(objectives)) < num_steps - 1
    degeneracy = detect_degeneracy(lax.stop_gradient(model), dataset, constraints)
    is_unobserved = find_unobserved_components(*lax.stop_gradient((model, dataset, constraints)))
    penalty = constraints.count_parameters(model) * jnp.log(dataset.total_weight)
    return Fit(
        model=model,
        log_likelihood=log_likelihood,
        bic=penalty - 2 * log_likelihood,
        num_steps=num_steps,
        converged=has_converged & dataset.is_finite & jnp.isfinite(log_likelihood),
        collapsed=degeneracy.is_collapsed | is_unobserved,
        padded_trace=jnp.where(is_recorded, jnp.roll(objectives, -1), final_objective),
        checksum=dataset.compute_checksum(),
    )


def warn_about_fit(fit: Fit, expect_convergence: bool = True) -> None:
    """Warn if a concrete `fit` has collapsed components or has not converged."""
    if not is_concrete(fit.collapsed, fit.converged, fit.num_steps):
        return
    if collapsed := np.flatnonzero(np.asarray(fit.collapsed)).tolist():
        warn_convergence(
            f"Components {collapsed} collapsed: they are empty, or fit only outliers, repeated "
            "values or too few rows, in all or in some columns. Their parameters and the "
            "log-likelihood are unreliable. Lower num_components, use a covariance type with fewer "
            "parameters, pass a prior, or remove the outliers."
        )
    if expect_convergence and not fit.converged:
        warn_convergence(
            f"EM did not converge in {fit.num_steps} steps. Raise max_steps, or lower "
            "num_components: overlapping components converge slowly. Without convergence, an "
            "implicit gradient is NaN. If EM stopped before max_steps, its objective is NaN: under "
            "jit, vmap or grad, NaN in x requires missing=True."
        )
