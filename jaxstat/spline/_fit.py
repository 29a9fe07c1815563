"""The closed-form posterior of a penalized spline or an additive model."""

from collections.abc import Sequence

from jax.sharding import Mesh

from jaxstat._core.data.partitioned import restore_keyboard_interrupt
from jaxstat._core.data.partitioning import RowPartitioner
from jaxstat._core.execution import make_executor
from jaxstat._core.pytree import replace
from jaxstat._core.tracing import get_array_namespace, is_eager
from jaxstat._core.types import ArrayLike, DataLike
from jaxstat._core.validation.input_schema import attach_schema
from jaxstat.spline._basis import BSpline
from jaxstat.spline._diagnostics import check_diagnostics
from jaxstat.spline._fit_result import Fit
from jaxstat.spline._growth import grow_fit, mark_underfit
from jaxstat.spline._prior import PriorLike
from jaxstat.spline._problem import SplineOptions
from jaxstat.spline._solver import fit_problem
from jaxstat.spline._validation import build_problem


@restore_keyboard_interrupt
def fit(
    x: DataLike,
    y: DataLike,
    *,
    num_basis: int | Sequence[int] | None = None,
    basis: BSpline | Sequence[BSpline] | None = None,
    prior: PriorLike = "roughness",
    tau: ArrayLike | None = None,
    noise_variance: DataLike | None = None,
    sample_weight: DataLike | None = None,
    mesh: Mesh | None = None,
    memory_budget: int | None = None,
) -> Fit:
    """Fit y = f(x) + noise, where f's B-spline coefficients have the prior β ~ N(0, τΣ).

    `num_basis`, `basis`, `prior` and `tau` may each be a list with one entry per column.

    Args:
        x: `(N,)`, or `(N, J)` for the additive model f₁(x₁) + ... + f_J(x_J).
        y: `(N,)`, or `(N, Y)` for several responses, each with a separate τ and noise variance.
        num_basis: the number of cubic functions, on knots that adapt to x. By default it doubles
            from 20 until the residuals pass a lack-of-fit test.
        basis: a basis to use instead of `num_basis`.
        prior: "roughness", which is flat on linear functions; "identity"; or the matrix Σ.
        tau: in the units of y²; `inf` is least squares. By default it maximizes the marginal
            likelihood, as does `noise_variance`.
        noise_variance: a scalar, or one value for each row or response.
        sample_weight: `(N,)` frequency weights.
        mesh: the devices to shard the rows over.
        memory_budget: in bytes; larger memory-mapped `x` and `y` are streamed.

    Returns:
        The Gaussian posterior of f.

    Raises:
        ValueError: if an argument is invalid, a column of `x` is constant, or the posterior is
            improper. Under `jit` and `vmap`, `converged` is false instead.
    """
    executor = make_executor(x, y, mesh=mesh, memory_budget=memory_budget, shard="rows")
    allow_streaming = is_eager(x, y, basis, prior, tau, noise_variance, sample_weight)
    partitioner = RowPartitioner.for_executor(executor, x, y, allow_streaming=allow_streaming)
    options = SplineOptions(num_basis, basis, prior, tau, noise_variance)
    problem = build_problem(x, y, options, sample_weight, partitioner)
    result = fit_problem(problem)
    check_diagnostics(result.diagnostics, problem)
    if options.is_growable:
        best = grow_fit(problem, prior, result)
        result = mark_underfit(best.fit, best.is_underfit)
        if best.problem is not problem:
            check_diagnostics(best.fit.diagnostics, best.problem)
    if partitioner.metadata is not None:
        namespace = get_array_namespace(partitioner.metadata)
        shape = len(problem.responses.high), len(partitioner.metadata)
        result = replace(
            result, row_noise_stds=namespace.broadcast_to(partitioner.metadata.T, shape)
        )
    return attach_schema(result, x)
