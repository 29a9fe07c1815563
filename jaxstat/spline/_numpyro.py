"""The spline model and its prior, for NumPyro."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxstat._core.data.origin import compute_origin_and_range
from jaxstat._core.numerics import lapack, linalg
from jaxstat._core.types import ArrayLike, DataLike
from jaxstat._core.validation.arguments import check_type
from jaxstat._core.validation.arrays import validate_hyperparameter
from jaxstat.spline._basis import BSpline, Curve, compute_design_matrix
from jaxstat.spline._diagonalization import DiagonalizedModel, build_diagonalized_model, grow_model
from jaxstat.spline._prior import PriorLike, TermPrior, validate_prior
from jaxstat.spline._problem import SplineOptions, SplineProblem
from jaxstat.spline._validation import build_problem


def numpyro_model(
    x: DataLike,
    y: DataLike,
    *,
    num_basis: int | Sequence[int] | None = None,
    basis: BSpline | Sequence[BSpline] | None = None,
    prior: PriorLike = "roughness",
    tau: ArrayLike | None = None,
    noise_variance: DataLike | None = None,
    sample_weight: DataLike | None = None,
) -> None:
    """The model that `spline.gibbs` samples, with the arguments and errors of `spline.fit`.

    It samples `unit_coefficients`, `unit_tau` and `unit_noise` in coordinates that suit NUTS,
    records `coefficients`, `tau` and `noise_variance` in the data's units, and observes `y`.
    """
    options = SplineOptions(num_basis, basis, prior, tau, noise_variance)
    with jax.ensure_compile_time_eval():
        model = build_diagonalized_model(build_problem(x, y, options, sample_weight))
        if options.is_growable:
            model = grow_model(model, prior)
        design = compute_problem_design(model.problem)
    run_numpyro_model(model, design)


def numpyro_prior(
    name: str,
    basis: BSpline,
    tau: ArrayLike,
    *,
    prior: TermPrior = "roughness",
    line_scale: ArrayLike | None = None,
) -> Curve:
    """Sample a curve whose coefficients are N(0, τΣ), inside another NumPyro model.

    Args:
        name: the site that records the coefficients. Standard normals are sampled at
            `name + "_unit"`, and the linear part of the roughness prior at `name + "_line"`.
        basis: the B-spline basis.
        tau: a positive scalar, or another site's value.
        prior: as in `fit`.
        line_scale: the standard deviation of a normal prior on the linear part's level and on its
            change across the basis. By default the roughness prior is flat in both.

    Returns:
        The curve.

    Raises:
        ValueError: if an argument is invalid.
    """
    import numpyro
    from numpyro import distributions

    check_type("basis", basis, BSpline)
    with jax.ensure_compile_time_eval():
        penalty = validate_prior(prior, (basis,))
        flat, penalized = jnp.split(penalty.transform, [penalty.num_flat], 1)
        penalized = linalg.dot(penalized, lapack.inv(penalty.factor[:, penalty.num_flat :]))
        # Orthogonalizing the two parts reduces their posterior correlation, which helps NUTS.
        penalized -= linalg.dot(flat, linalg.dot(flat.T, penalized))
        flat /= jnp.maximum(jnp.ptp(flat, 0), flat[0])[None]
    normal = distributions.Normal().expand([penalized.shape[1]]).to_event(1)
    coordinates = jnp.sqrt(validate_hyperparameter("tau", tau)) * numpyro.sample(
        f"{name}_unit", normal
    )
    coefficients = linalg.matvec(penalized, coordinates)
    if penalty.num_flat:
        linear_prior = distributions.ImproperUniform(distributions.constraints.real, (), (2,))
        if line_scale is not None:
            scale = validate_hyperparameter("line_scale", line_scale)
            linear_prior = distributions.Normal(0, scale).expand([2]).to_event(1)
        coefficients += linalg.matvec(flat, numpyro.sample(f"{name}_line", linear_prior))
    return Curve(basis, numpyro.deterministic(name, coefficients))


@jax.jit
def compute_problem_design(problem: SplineProblem) -> Array:
    """Return the design matrix of a problem whose rows are in memory."""
    return compute_design_matrix(
        problem.bases, compute_origin_and_range(problem.rows, problem.weights)[0]
    )


def _sample_variances(model: DiagonalizedModel) -> tuple[Array, Array]:
    """Return each log τ and the noise standard deviation, sampled relative to the estimates."""
    import numpyro
    from numpyro.distributions import HalfCauchy

    log_taus, noise_std = model.log_taus, jnp.exp(model.log_noise / 2)
    if model.reduced.log_taus is None:
        scales = jnp.exp((jnp.stack([term.log_tau_scale for term in model.terms]) - log_taus) / 2)
        log_taus += 2 * jnp.log(numpyro.sample("unit_tau", HalfCauchy(scales).to_event(1)))
    if model.reduced.log_noise is None:
        scale = jnp.exp((model.log_y_variance - model.log_noise) / 2)
        noise_std *= numpyro.sample("unit_noise", HalfCauchy(scale))
    return log_taus, noise_std


def _sample_theta(model: DiagonalizedModel, log_taus: Array, noise_std: Array) -> Array:
    """Return θ under a flat density, sampled in coordinates that whiten each term's conditional."""
    import numpyro
    from numpyro.distributions import ImproperUniform, constraints

    penalty = model.reduced.penalty
    improper = ImproperUniform(constraints.real, (), penalty.transform.shape[1:])
    whitened = numpyro.sample("unit_coefficients", improper)
    flat, *term_values = jnp.split(whitened, np.cumsum((penalty.num_flat, *penalty.ranks[:-1])))
    theta = model.flat_transform @ (model.flat_mean + noise_std * flat)
    log_jacobian = penalty.num_flat * jnp.log(noise_std)
    for term, values, log_tau in zip(model.terms, term_values, log_taus, strict=True):
        prior_precision = term.prior_precision * noise_std**2 * jnp.exp(-log_tau)
        precision = term.data_precision + prior_precision
        mean = (model.target @ term.design + prior_precision * term.prior_mean) / precision
        std = noise_std / jnp.sqrt(precision)
        theta += term.transform @ (mean + std * values)
        log_jacobian += jnp.log(std).sum()
    numpyro.factor("jacobian", log_jacobian)
    return theta


def run_numpyro_model(model: DiagonalizedModel, design: Array) -> None:
    """Declare the sites. The densities are NumPyro's; `model` only reparameterizes them."""
    import numpyro
    from numpyro import distributions, handlers

    problem, reduced, penalty = model.problem, model.reduced, model.reduced.penalty
    log_taus, noise_std = _sample_variances(model)
    theta = _sample_theta(model, log_taus, noise_std)
    is_proper = penalty.repeat_by_row(jnp.isfinite(log_taus))
    prior_stds = jnp.exp(jnp.where(is_proper, penalty.repeat_by_row(log_taus), 0) / 2)
    prior = distributions.Normal(0, prior_stds).mask(is_proper)
    penalty_residuals = penalty.factor @ (theta + reduced.origin_coordinates)
    numpyro.factor("prior", prior.log_prob(penalty_residuals).sum())

    weights, coefficients = problem.weights, penalty.transform @ theta
    y = (
        compute_origin_and_range(problem.responses, weights)[0][0] - reduced.origin
    ) / reduced.scale
    row_stds = noise_std if problem.noise_stds is None else problem.noise_stds[0] / reduced.scale
    with (
        numpyro.plate("row", len(y)),
        handlers.scale(scale=1.0 if weights is None else jnp.maximum(weights, 1e-30)),
    ):
        numpyro.sample("y", distributions.Normal(coefficients @ design, row_stds), obs=y)
    level = reduced.origin.rounded() * (jnp.arange(len(coefficients)) < problem.bases[0].num_basis)
    numpyro.deterministic("scaled", coefficients)
    numpyro.deterministic("coefficients", level + reduced.scale * coefficients)
    numpyro.deterministic("tau", reduced.scale**2 * jnp.exp(log_taus).squeeze())
    numpyro.deterministic("noise_variance", (reduced.scale * noise_std) ** 2)
