"""The mixture as a NumPyro model, whose densities share no arithmetic with the Gibbs sampler."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, TypedDict, Unpack

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import solve_triangular

from jaxstat._core.numerics import linalg
from jaxstat._core.numerics.double_word import DoubleWord
from jaxstat._core.types import DataLike, HostOrDeviceArray
from jaxstat._core.validation.arguments import check_type, validate_integer
from jaxstat.mixture._api.gibbs import sweep
from jaxstat.mixture._api.model_options import FixedArgument
from jaxstat.mixture._api.numpyro_sites import (
    compute_site_scale,
    convert_from_sites,
    convert_to_sites,
)
from jaxstat.mixture._api.prior import Prior, check_prior
from jaxstat.mixture._data.validation import validate_input
from jaxstat.mixture._gaussian.conversion import convert_covariance
from jaxstat.mixture._gaussian.covariance_structures import (
    CovarianceType,
    check_covariance,
    get_structure,
)
from jaxstat.mixture._gaussian.density import get_dense_factors
from jaxstat.mixture._gaussian.distribution import GaussianMixture

if TYPE_CHECKING:
    from numpyro.distributions import Distribution
    from numpyro.infer import HMC, HMCGibbs

# NumPyro requires positive scales, so this replaces a row weight of zero.
MIN_ROW_WEIGHT = 1e-30


class SweepOptions(TypedDict, total=False):
    sample_weight: DataLike | None
    labels: DataLike | None
    fixed: FixedArgument
    missing: bool | None


class _PriorSample(NamedTuple):
    model: GaussianMixture
    weights: Array
    components: "Distribution"
    """In the prior's units."""


def numpyro_model(
    x: DataLike,
    num_components: int,
    prior: Prior,
    *,
    covariance: CovarianceType = "full",
    sample_weight: DataLike | None = None,
    labels: DataLike | None = None,
    missing: bool | None = None,
) -> None:
    """The model that `gibbs` samples, with the labels marginalized, for NumPyro's samplers.

    It has the sites of `numpyro_prior`, and observes `x`. The arguments are those of `gibbs`.

    Raises:
        ValueError: if an argument is invalid.
    """
    num_components = validate_integer("num_components", num_components)
    validated = validate_input(x, sample_weight, missing, labels, num_components)
    check_covariance(covariance)
    check_prior(prior, covariance, num_components, validated.rows.shape[1])
    model = make_numpyro_model(num_components, covariance, validated.max_missing_per_row > 0)
    model(DoubleWord.split(validated.rows), prior, validated.weights, validated.labels)


def numpyro_prior(
    num_components: int, prior: Prior, *, covariance: CovarianceType = "full"
) -> GaussianMixture:
    """Sample a mixture from `prior`, inside a NumPyro model.

    The sample sites are in the prior's units, so step sizes do not depend on the data's: `weights`,
    `unit_means`, and `unit_factors` (Cholesky factors) or `unit_variances`. The deterministic sites
    `means` and `covariances` are in the data's units.

    Args:
        num_components, prior, covariance: as in `gibbs`.

    Returns:
        The sampled mixture.

    Raises:
        ValueError: if an argument is invalid.
    """
    num_components = validate_integer("num_components", num_components)
    check_covariance(covariance)
    check_type("prior", prior, Prior)
    check_prior(prior, covariance, num_components, len(prior.scale_cholesky))
    return convert_covariance(_sample_prior(num_components, covariance, prior).model, covariance)


def numpyro_gibbs(
    kernel: "HMC",
    rows: Callable[[dict[str, Array]], DataLike],
    num_components: int,
    prior: Prior,
    *,
    covariance: CovarianceType = "full",
    **options: Unpack[SweepOptions],
) -> "HMCGibbs":
    """Combine `sweep`, for the sites of `numpyro_prior`, with `kernel` for the other sites.

    Args:
        kernel: NumPyro's `NUTS` or `HMC`, on a model that calls `numpyro_prior`.
        rows: a function from the other sites' values to the rows that follow the mixture. Nothing
            else in the model may depend on the mixture.
        num_components, prior, covariance: the arguments of that call of `numpyro_prior`.
        **options: `sample_weight`, `labels`, `fixed` and `missing`, for `sweep`.

    Returns:
        A kernel for NumPyro's `MCMC`.
    """
    from numpyro import handlers
    from numpyro.infer import HMCGibbs

    def update_sites(
        rng_key: Array, gibbs_sites: dict[str, Array], hmc_sites: dict[str, Array]
    ) -> dict[str, Array]:
        model = convert_from_sites(gibbs_sites, prior, compute_site_scale(prior, covariance))
        model = sweep(rng_key, model, rows(hmc_sites), prior, covariance=covariance, **options)
        sites = convert_to_sites(model, prior)
        return {name: value.reshape(gibbs_sites[name].shape) for name, value in sites.items()}

    tracer = handlers.trace(handlers.seed(numpyro_prior, 0))
    trace = tracer.get_trace(num_components, prior, covariance=covariance)
    site_names = [name for name, site in trace.items() if site["type"] == "sample"]
    return HMCGibbs(kernel, update_sites, site_names)


@functools.cache
def make_numpyro_model(
    num_components: int, covariance: CovarianceType, has_missing: bool
) -> Callable[..., None]:
    """Return the model of validated arrays. Caching it lets its callers reuse compiled programs."""

    def run_model(
        rows: DoubleWord,
        prior: Prior,
        row_weights: HostOrDeviceArray | None,
        labels: HostOrDeviceArray | None,
    ) -> None:
        import numpyro
        from numpyro import distributions, handlers

        sample = _sample_prior(num_components, covariance, prior)
        offsets, scale = rows - prior.location[None], jnp.ones(())
        if row_weights is not None:
            offsets = jnp.where(row_weights[:, None] > 0, offsets, 0)
            scale = jnp.maximum(row_weights, MIN_ROW_WEIGHT)
        with numpyro.plate("row", len(offsets)), handlers.scale(scale=scale):
            if has_missing or labels is not None:
                log_joint = _compute_marginal_log_joint(sample.model, prior, offsets, labels)
                numpyro.factor("x", jax.nn.logsumexp(log_joint, 1))
            else:
                mixing = distributions.Categorical(sample.weights)
                mixture = distributions.MixtureSameFamily(mixing, sample.components)
                site_scale = compute_site_scale(prior, covariance)
                whitened = solve_triangular(site_scale, offsets.T, lower=True).T
                numpyro.sample("x", mixture, obs=whitened)

    return run_model


def _sample_prior(num_components: int, covariance: CovarianceType, prior: Prior) -> _PriorSample:
    import numpyro
    from numpyro import distributions

    dim, structure = len(prior.scale_cholesky), get_structure(covariance)
    num_factors, num_variances, _ = structure.get_factor_shape(num_components, dim)
    zeros, mean_scale = jnp.zeros((num_components, dim)), 1 / jnp.sqrt(prior.mean_precision)
    sites = {"weights": jnp.ones(1)}

    def sample_site(name: str, distribution: "Distribution") -> Array:
        sites[name] = numpyro.sample(name, distribution)
        return sites[name]

    if num_components > 1:
        concentration = jnp.broadcast_to(prior.concentration, num_components)
        sample_site("weights", distributions.Dirichlet(concentration))
    if structure.is_dense and dim > 1:
        factor_prior = distributions.InverseWishartCholesky(prior.dof, scale_tril=jnp.eye(dim))
        factors = sample_site("unit_factors", factor_prior.expand([num_factors]).to_event(1))
        factors = jnp.broadcast_to(factors, (num_components, dim, dim))
        mean_prior = distributions.MultivariateNormal(zeros, scale_tril=mean_scale * factors)
        means = sample_site("unit_means", mean_prior.to_event(1))
        components = distributions.MultivariateNormal(means, scale_tril=factors)
    else:
        variance_prior = distributions.InverseGamma(prior.dof / 2, 1 / 2)
        variance_prior = variance_prior.expand([num_factors, num_variances]).to_event(2)
        stds = jnp.sqrt(sample_site("unit_variances", variance_prior))
        stds = jnp.broadcast_to(stds, (num_components, dim))
        means = sample_site(
            "unit_means", distributions.Normal(zeros, mean_scale * stds).to_event(2)
        )
        components = distributions.Normal(means, stds).to_event(1)
    model = convert_from_sites(sites, prior, compute_site_scale(prior, covariance))
    numpyro.deterministic("means", model.locations.rounded())
    numpyro.deterministic("covariances", linalg.compute_gram_matrix(get_dense_factors(model)))
    return _PriorSample(model, sites["weights"], components)


def _compute_marginal_log_joint(
    model: GaussianMixture, prior: Prior, offsets: Array, labels: HostOrDeviceArray | None
) -> Array:
    """Return the `(N, K)` log joint densities of the observed values, up to a constant."""
    scale = linalg.compute_marginal_std(prior.scale_cholesky)[None, None]
    is_observed = ~jnp.isnan(offsets)[:, None]
    residuals = jnp.nan_to_num(offsets)[:, None] - (model.locations - prior.location[None])[None]
    covariances = linalg.compute_gram_matrix(get_dense_factors(model)[None] / scale[..., None])
    is_pair_observed = is_observed[..., None] & is_observed[:, :, None]
    covariances = jnp.where(is_pair_observed, covariances, jnp.eye(model.dim)[None, None])
    factors = linalg.cholesky(covariances, jnp.zeros_like(residuals))
    whitened = linalg.matvec(linalg.inverse(factors), jnp.where(is_observed, residuals / scale, 0))
    log_volumes = linalg.log_determinant(factors, model.dim)
    log_joint = model.log_weights[None] - (whitened**2).sum(2) / 2 - log_volumes
    if labels is None:
        return log_joint
    components = jnp.arange(model.num_components)
    is_excluded = (labels[:, None] >= 0) & (labels[:, None] != components[None])
    return jnp.where(is_excluded, -jnp.inf, log_joint)
