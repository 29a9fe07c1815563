"""Bayesian averaging of the linear regressions on all subsets of the columns."""

import functools
from typing import Literal

import jax
import numpy as np
from jax import Array

from jaxstat._core.execution import Executor, make_executor
from jaxstat._core.execution.memory import check_device_memory
from jaxstat._core.numerics.double_word import call_in_float64
from jaxstat._core.tracing import get_float_dtype, is_concrete
from jaxstat._core.types import ArrayLike, DataLike, HostOrDeviceArray
from jaxstat._core.validation.arguments import (
    check_key,
    check_option,
    validate_integer,
    warn_convergence,
)
from jaxstat._core.validation.arrays import (
    check_values,
    validate_data,
    validate_float_array,
    validate_scalar,
)
from jaxstat._core.validation.frames import get_column_names
from jaxstat._core.validation.input_schema import set_schema
from jaxstat.ensemble._g_prior import GPriorProblem, build_problem
from jaxstat.ensemble._subset_enumeration import enumerate_subsets
from jaxstat.ensemble._subset_result import (
    MAX_INCLUSION_ERROR,
    PosteriorSummary,
    Subsets,
    build_subsets,
    summarize_posterior,
)
from jaxstat.ensemble._subset_sampling import SamplerConfig, sample_subsets
from jaxstat.learners._precision import MIN_FLOAT32_STD, has_extra_precision, measure_collinearity
from jaxstat.learners._target_encoding import encode_targets

# The numbers of columns up to which enumeration is the default, and up to which it is allowed.
MAX_DEFAULT_EXACT_COLUMNS, MAX_EXACT_COLUMNS = 24, 30
# The initial limit on a chain's subset size, which is doubled while any chain reaches it.
INITIAL_CAPACITY = 48
# The correlations cannot resolve a combination of standardized columns with a lower std than this.
MIN_GRAM_STD = 1e-4
MODEL_PRIORS = {"uniform": 0.5, "beta_binomial": (1.0, 1.0)}

type ModelPrior = Literal["uniform", "beta_binomial"] | float | tuple[float, float]


def average_subsets(
    x: DataLike,
    y: DataLike,
    *,
    g: float | None = None,
    model_prior: ModelPrior = "uniform",
    key: Array | None = None,
    sample_weight: ArrayLike | None = None,
    method: Literal["exact", "gibbs"] | None = None,
    num_chains: int = 32,
    num_steps: int | None = None,
    num_top: int = 20,
    memory_budget: float | None = None,
) -> Subsets:
    """Average the regressions of y on every subset of the columns, under Zellner's g-prior.

    Every subset has an intercept. A subset with linearly dependent columns has probability zero.

    Args:
        x: the rows, `(N, P)`.
        y: the response, `(N,)`.
        g: the prior has 1 / g of the information in the data; by default g is N.
        model_prior: "uniform" over subsets; "beta_binomial", which is uniform over their sizes; the
            parameters `(a, b)` of another beta-binomial; or each column's inclusion probability.
        key: a random key, which only sampling requires.
        sample_weight: the frequency of each row.
        method: "exact" or "gibbs"; by default "exact" up to 24 columns.
        num_chains: the number of Gibbs chains.
        num_steps: the steps per chain; by default 100 per column, and at least 5,000.
        num_top: the number of most probable subsets to report.
        memory_budget: the bytes of workspace for one batch of subsets or chains.

    Returns:
        The inclusion probabilities and the coefficients' posterior moments, as a predictor.

    Raises:
        ValueError: if y is constant, the weights sum to at most 3, or `method` lacks a key or has
            too many columns.
    """
    rows, weights = validate_data(x, sample_weight)
    num_rows, num_columns = rows.shape
    targets, encoding = encode_targets(y, num_rows, weights, False)
    if encoding.num_outputs > 1:
        raise ValueError(f"y must be one response; got shape {np.shape(y)}.")
    priors = _validate_g(g), _validate_model_prior(model_prior)
    if method is None:
        method = "exact" if num_columns <= MAX_DEFAULT_EXACT_COLUMNS else "gibbs"
    num_steps = max(5000, 100 * num_columns) if num_steps is None else num_steps
    config = SamplerConfig(
        num_chains=validate_integer("num_chains", num_chains, 2),
        num_steps=validate_integer("num_steps", num_steps),
        capacity=min(num_columns, num_rows - 1),
        num_top=validate_integer("num_top", num_top),
    )
    _check_method(method, key, num_columns, config)
    key = key if method == "gibbs" else None
    executor = make_executor(rows, memory_budget=memory_budget)

    min_std, requires_float64 = measure_collinearity(rows, weights)
    requires_exact_rows = min_std < MIN_FLOAT32_STD and get_float_dtype() == np.float32
    if requires_exact_rows and not is_concrete(targets, weights, priors, key):
        raise ValueError(
            "The columns of x are too collinear for float32, in which traced arguments are "
            "computed: call average_subsets outside jit, vmap and grad, or turn on jax_enable_x64."
        )
    build = functools.partial(build_problem, is_collinear=min_std < MIN_GRAM_STD)
    row_weights = np.ones(num_rows) if weights is None else weights
    problem = call_in_float64(build, rows, targets, row_weights, *priors)
    _check_problem(problem)
    if key is None:
        run = functools.partial(_enumerate, num_top=config.num_top, executor=executor)
        summary = call_in_float64(run, problem)
    else:
        summary = _sample_with_growing_capacity(key, problem, config, executor)
    _warn_if_not_converged(summary)
    result = build_subsets(summary, problem, encoding, requires_exact_rows)
    return set_schema(result, get_column_names(x), requires_float64 and has_extra_precision(rows))


def _validate_g(g: float | None) -> HostOrDeviceArray | None:
    if g is None:
        return None
    return validate_scalar("g", g, lambda g: (g > 0) & (g < np.inf), "positive and finite")


def _validate_model_prior(model_prior: ModelPrior) -> HostOrDeviceArray:
    if isinstance(model_prior, str):
        check_option("model_prior", model_prior, MODEL_PRIORS)
        return np.asarray(MODEL_PRIORS[model_prior])
    values = validate_float_array("model_prior", model_prior)
    if values.shape != (2,):
        return validate_scalar(
            "model_prior", values, lambda p: (p > 0) & (p < 1), "between 0 and 1"
        )
    check_values("model_prior", values, lambda v: (v > 0) & (v < np.inf), "positive and finite")
    return values


def _check_method(method: str, key: Array | None, num_columns: int, config: SamplerConfig) -> None:
    check_option("method", method, ("exact", "gibbs"))
    if method == "exact":
        if num_columns > MAX_EXACT_COLUMNS:
            raise ValueError(
                f'x has 2^{num_columns} subsets, too many to enumerate: use method="gibbs".'
            )
        return
    if key is None:
        raise ValueError(
            f"Sampling subsets of {num_columns} columns requires key=jax.random.key(0)."
        )
    check_key(key)
    check_device_memory(
        8 * config.num_chains * (2 * num_columns**2 + 12 * config.num_steps),
        f"{config.num_chains} chains",
        "Lower num_chains or num_steps, or drop columns.",
    )


def _check_problem(problem: GPriorProblem) -> None:
    if not is_concrete(problem.total_weight, problem.stds):
        return
    if problem.total_weight <= 3:
        raise ValueError(
            f"The rows have a total weight of {problem.total_weight:.3g}, but the noise variance "
            "requires more than 3. sample_weight contains frequencies, and must not be normalized."
        )
    if problem.stds[-1] == 0 or not problem.stds[:-1].any():
        name = "y" if problem.stds[-1] == 0 else "Every column of x"
        raise ValueError(f"{name} is constant, so the regression is undefined.")


def _warn_if_not_converged(summary: PosteriorSummary) -> None:
    if not is_concrete(summary.converged) or summary.converged:
        return
    if (max_error := np.max(summary.inclusion_error)) > MAX_INCLUSION_ERROR:
        warn_convergence(
            "The chains disagree: an inclusion probability has a standard error of "
            f"{max_error:.2g}. Raise num_steps or num_chains."
        )
    else:
        warn_convergence(
            "The residuals are so small, and g so large, that rounding error affects the posterior "
            "odds: lower g."
        )


def _sample_with_growing_capacity(
    key: Array, problem: GPriorProblem, config: SamplerConfig, executor: Executor
) -> PosteriorSummary:
    """Start below `config.capacity` if possible, as the cost of a step grows with the capacity."""
    capacity = INITIAL_CAPACITY if is_concrete(key, problem) else config.capacity
    while True:
        current_config = config._replace(capacity=min(capacity, config.capacity))
        run = functools.partial(_sample, config=current_config, executor=executor)
        summary, is_restricted = call_in_float64(run, key, problem)
        if capacity >= config.capacity or not is_restricted:
            return summary
        capacity *= 2


@jax.jit(static_argnames=("num_top", "executor"))
@jax.default_matmul_precision("highest")
def _enumerate(problem: GPriorProblem, num_top: int, executor: Executor) -> PosteriorSummary:
    return summarize_posterior(problem, enumerate_subsets(problem, num_top, executor))


@jax.jit(static_argnames=("config", "executor"))
@jax.default_matmul_precision("highest")
def _sample(
    key: Array, problem: GPriorProblem, config: SamplerConfig, executor: Executor
) -> tuple[PosteriorSummary, Array]:
    posterior, is_restricted = sample_subsets(key, problem, config, executor)
    return summarize_posterior(problem, posterior), is_restricted
