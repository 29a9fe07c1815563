"""Minimize the penalized cross-entropy by Newton's method with conjugate gradients.

The parameters are K - 1 orthonormal contrasts of the K classes' coefficients.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.sparse.linalg import cg
from jaxtyping import Bool, Float

from jaxstat._core.numerics import lapack
from jaxstat.conjugate._least_squares import keep_tangent_only

MAX_NEWTON_STEPS = 100
# From this many classes, the preconditioner saves more time than it takes.
MIN_PRECONDITIONED_CLASSES = 32

Contrasts = Float[Array, "contrasts coefficients"]


def expand_contrasts(contrasts: Contrasts) -> Float[Array, "classes coefficients"]:
    """Map K - 1 rows isometrically to K rows that sum to zero, by a Householder reflection."""
    sqrt_k, sums = (len(contrasts) + 1) ** 0.5, contrasts.sum(0, keepdims=True)
    return jnp.concatenate([-sums / sqrt_k, contrasts - sums / (sqrt_k * (sqrt_k + 1))])


def _project_to_contrasts(values: Array) -> Array:
    """Apply the transpose of `expand_contrasts`."""
    sqrt_k, head, tail = len(values) ** 0.5, values[:1], values[1:]
    return tail - (head + tail.sum(0, keepdims=True) / (sqrt_k + 1)) / sqrt_k


class LogisticProblem(NamedTuple):
    """The weighted mean cross-entropy, plus `‖contrasts @ penalty_factor‖² / 2`."""

    design: Array
    y: Array
    weights: Array
    """`(N,)`, summing to 1."""
    penalty_factor: Array

    def compute_logits(self, contrasts: Contrasts) -> Float[Array, "classes rows"]:
        return expand_contrasts(contrasts) @ self.design

    def compute_loss(self, contrasts: Contrasts) -> Float[Array, ""]:
        log_probabilities = jax.nn.log_softmax(self.compute_logits(contrasts), axis=0)
        log_likelihood = (self.y * log_probabilities).sum(0) @ self.weights
        return ((contrasts @ self.penalty_factor) ** 2).sum() / 2 - log_likelihood

    def compute_newton_step(
        self, contrasts: Contrasts, tolerance: float, gradient: Contrasts | None = None
    ) -> Contrasts:
        """Solve `hessian @ step = -gradient`, by default for the gradient of the loss."""
        probabilities = jax.nn.softmax(self.compute_logits(contrasts), axis=0)

        def multiply_by_hessian(step: Array) -> Array:
            logit_changes = self.compute_logits(step)
            mean_change = (probabilities * logit_changes).sum(0, keepdims=True)
            return self._backpropagate(probabilities * (logit_changes - mean_change), step)

        if gradient is None:
            gradient = self._backpropagate(probabilities - self.y, contrasts)
        solution, _ = cg(
            multiply_by_hessian,
            gradient,
            M=self._build_preconditioner(probabilities),
            tol=tolerance,
            maxiter=max(4 * contrasts.size, 50),
        )
        return -solution

    def _backpropagate(self, residuals: Array, contrasts: Array) -> Array:
        """Return the gradient for `(K, N)` logit residuals, plus that of the penalty."""
        if len(residuals) == 2:  # A single contrast halves the work of the product.
            gradient = _project_to_contrasts(residuals) * self.weights[None] @ self.design.T
        else:
            gradient = _project_to_contrasts(residuals @ (self.design * self.weights[None]).T)
        return gradient + contrasts @ self.penalty_factor @ self.penalty_factor.T

    def _build_preconditioner(self, probabilities: Array) -> Callable[[Array], Array] | None:
        """Invert the Hessian's per-class diagonal blocks, which dominate for many classes."""
        width = len(self.design)
        # With many columns, the blocks would use far more memory than `probabilities`.
        if len(probabilities) < max(MIN_PRECONDITIONED_CLASSES, width**2 / 4):
            return None
        products = (self.design[:, None] * self.design[None]).reshape(width**2, -1)
        blocks = (probabilities * (1 - probabilities)) @ (products * self.weights[None]).T
        penalty = self.penalty_factor @ self.penalty_factor.T
        blocks = blocks.reshape(-1, width, width) + penalty[None]
        # Without a penalty, a block may be singular.
        jitter = 1e-5 * jnp.trace(blocks, axis1=1, axis2=2) + jnp.finfo(blocks.dtype).eps ** 2
        inverses = jax.vmap(lapack.inv)(blocks + jitter[:, None, None] * jnp.eye(width)[None])
        return lambda step: _project_to_contrasts(
            jnp.einsum("kij,kj->ki", inverses, expand_contrasts(step))
        )


class _NewtonState(NamedTuple):
    contrasts: Array
    loss: Array
    max_logit_change: Array
    num_steps: Array | int


class _LineSearchState(NamedTuple):
    step_size: Array
    loss: Array


def solve_newton_cg(problem: LogisticProblem) -> tuple[Contrasts, Bool[Array, ""]]:
    """Return the minimizer, with implicit derivatives, and whether the iteration converged."""
    constant_problem = lax.stop_gradient(problem)
    dtype = problem.y.dtype
    # Each step is about 100 times smaller than the last, so the next is below rounding error.
    tolerance = jnp.finfo(dtype).eps ** 0.45
    zeros = jnp.zeros((len(problem.y) - 1, len(problem.design)), dtype)
    state = lax.while_loop(
        lambda state: (state.max_logit_change > tolerance) & (state.num_steps < MAX_NEWTON_STEPS),
        lambda state: _run_newton_step(constant_problem, state),
        _NewtonState(zeros, constant_problem.compute_loss(zeros), jnp.ones((), dtype), 0),
    )
    # Without a penalty, separable classes stop only because their probabilities round to 1.
    is_penalized = constant_problem.penalty_factor[1:].any()
    is_bounded = is_penalized | (state.loss > 1e-4) & (jnp.abs(state.contrasts).max(initial=0) < 30)
    # This step has value zero, and the derivatives that the implicit function theorem gives.
    gradient = keep_tangent_only(jax.grad(problem.compute_loss)(state.contrasts))
    step = constant_problem.compute_newton_step(state.contrasts, 1e-6, gradient)
    return state.contrasts + step, (state.max_logit_change <= tolerance) & is_bounded


def _run_newton_step(problem: LogisticProblem, state: _NewtonState) -> _NewtonState:
    """Take an inexact Newton step, halved until the loss does not increase."""
    eps, step = jnp.finfo(state.loss.dtype).eps, problem.compute_newton_step(state.contrasts, 0.01)

    def halve_step(trial: _LineSearchState) -> _LineSearchState:
        step_size = trial.step_size / 2
        return _LineSearchState(step_size, problem.compute_loss(state.contrasts + step_size * step))

    trial = lax.while_loop(
        lambda trial: ~(trial.loss <= state.loss * (1 + 100 * eps)) & (trial.step_size > eps),
        halve_step,
        _LineSearchState(jnp.full_like(state.loss, 2), jnp.full_like(state.loss, jnp.inf)),
    )
    changes = jnp.abs(problem.compute_logits(step))
    changes /= 1 + jnp.abs(problem.compute_logits(state.contrasts))
    max_change = changes.max(where=(problem.weights > 0)[None], initial=0)
    contrasts = state.contrasts + trial.step_size * step
    return _NewtonState(contrasts, trial.loss, max_change, state.num_steps + 1)
