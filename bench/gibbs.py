"""Mixture Gibbs: the speed of plain sweeps, and effective draws per second of the default call."""

import functools
import os
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, random
from jax.scipy.linalg import solve_triangular

import jaxstat as js
from bench.synthetic_data import make_clusters
from bench.timing import Measurement, SkipReason, Timing, measure_r_script, time_call, time_nuts

# The prior of the sweep cases has concentration 1, mean 0, this mean precision, D + 4 degrees of
# freedom and the identity as its scale.
MEAN_PRECISION = 0.01


def measure_jaxstat_sweeps(
    num_rows: int, dim: int, num_components: int, num_chains: int, num_sweeps: int
) -> Measurement:
    """Time the public call, with its validation, relabeling and R-hat."""
    x, start = make_clusters(num_rows, dim, num_components)
    sample = functools.partial(
        js.mixture.gibbs,
        prior=js.mixture.Prior(1, np.zeros(dim), MEAN_PRECISION, dim + 4, 1),
        start=js.mixture.GaussianMixture(*start),
        num_chains=num_chains,
        num_warmup=0,
        num_draws=num_sweeps,
    )
    posterior, timing = time_call(lambda: sample(random.key(0), x, num_components))
    output = _summarize_means(posterior.draws.means)
    return Measurement(timing, output, num_rows * num_chains * num_sweeps)


def _summarize_means(means: Array) -> np.ndarray:
    """Average the sorted first coordinates over the second half of each chain."""
    means = np.asarray(means)
    return np.sort(means[:, means.shape[1] // 2 :, :, 0], -1).mean((0, 1))


class _TextbookState(NamedTuple):
    weights: Array
    means: Array
    precision_factors: Array
    """Each component's precision matrix is `factor @ factor.T`."""


def _run_textbook_sweep(x: Array, state: _TextbookState, key: Array) -> _TextbookState:
    weights, means, factors = state
    num_components, dim = means.shape
    label_key, chi_key, mean_key, bartlett_key, weight_key = random.split(key, 5)
    if dim == 1:
        whitened, log_determinants = (x[:, None] - means) * factors[:, 0], jnp.log(factors[:, 0, 0])
    else:
        whitened = jnp.einsum("nkd,kde->nke", x[:, None] - means, factors)
        log_determinants = jnp.linalg.slogdet(factors).logabsdet
    log_joint = jnp.log(weights) + log_determinants - (whitened**2).sum(-1) / 2
    indicators = jax.nn.one_hot(random.categorical(label_key, log_joint), num_components)

    counts, sums = indicators.sum(0), indicators.T @ x
    precision = (MEAN_PRECISION + counts)[:, None]
    scale = jnp.eye(dim) + jnp.einsum("nk,nd,ne->kde", indicators, x, x)
    scale -= sums[:, :, None] * (sums / precision)[:, None]
    chi = jnp.sqrt(2 * random.gamma(chi_key, (dim + 4 + counts[:, None] - jnp.arange(dim)) / 2))
    noise = random.normal(mean_key, (num_components, dim, 1)) / jnp.sqrt(precision)[..., None]
    if dim == 1:
        factors = chi[..., None] / jnp.sqrt(scale)
        offsets = noise / factors
    else:
        bartlett = jnp.tril(random.normal(bartlett_key, scale.shape), -1)
        bartlett += chi[..., None] * jnp.eye(dim)
        scale_cholesky = jnp.linalg.cholesky(scale)
        factors = solve_triangular(scale_cholesky, bartlett, trans=1, lower=True)
        offsets = scale_cholesky @ solve_triangular(bartlett, noise, trans=1, lower=True)
    weights = random.dirichlet(weight_key, 1 + counts)
    return _TextbookState(weights, sums / precision + offsets[..., 0], factors)


def measure_textbook_sweeps(
    num_rows: int, dim: int, num_components: int, num_chains: int, num_sweeps: int
) -> Measurement:
    """Time `random.categorical` and `random.gamma` under `vmap` and `scan`."""
    x, start = make_clusters(num_rows, dim, num_components)

    @jax.jit
    @functools.partial(jax.vmap, in_axes=(None, 0))
    def sample_chains(x: Array, keys: Array) -> _TextbookState:
        def step(state: _TextbookState, key: Array) -> tuple[_TextbookState, _TextbookState]:
            state = _run_textbook_sweep(x, state, key)
            return state, state

        # The start's covariances are identities, and so are their own precision factors.
        _, draws = jax.lax.scan(step, _TextbookState(*start), keys)
        return draws

    x, keys = jnp.asarray(x), random.split(random.key(0), (num_chains, num_sweeps))
    with jax.default_matmul_precision("highest"):
        draws, timing = time_call(lambda: sample_chains(x, keys))
    return Measurement(timing, _summarize_means(draws.means), num_rows * num_chains * num_sweeps)


def measure_bayesm_sweeps(
    num_rows: int, dim: int, num_components: int, num_chains: int, num_sweeps: int
) -> Measurement | SkipReason:
    """Time one chain on one core, and count its work once per core."""
    x, start = make_clusters(num_rows, dim, num_components)
    labels = 1 + np.linalg.norm(x[:, None] - start.means, axis=2).argmin(1)
    num_sweeps = max(num_sweeps, 4 * 10**7 // (num_rows * num_components * dim))
    arguments = num_components, num_sweeps, MEAN_PRECISION
    work_units = num_rows * num_sweeps * os.cpu_count()
    return measure_r_script("bayesm", np.c_[labels, x], arguments, work_units)


def _make_univariate_data(num_rows: int, num_components: int) -> np.ndarray:
    if num_rows == 82:
        return js.datasets.galaxies()
    x, _ = make_clusters(num_rows, 1, num_components)
    return x[:, 0]


def _make_ess_measurement(
    timing: Timing, weights: Array, means: Array, covariances: Array
) -> Measurement:
    """Take as the work the smallest bulk ESS of the parameters, sorted by mean in each draw."""
    order = jnp.argsort(means[..., 0], -1)
    weights, means, variances = (
        jnp.take_along_axis(values, order, -1)
        for values in (weights, means[..., 0], covariances[..., 0, 0])
    )
    min_ess = js.mcmc.ess(jnp.stack([weights, means, variances], 2)).min()
    return Measurement(timing, np.median(means, (0, 1)), float(min_ess))


def measure_jaxstat_ess(
    num_rows: int, num_components: int, num_chains: int, *, use_mesh: bool = False
) -> Measurement:
    """Time the default call, with its prior, starts, warm-up, jumps, relabeling and R-hat."""
    mesh = None
    if use_mesh:
        jax.config.update("jax_num_cpu_devices", os.cpu_count())
        mesh = jax.make_mesh((jax.device_count(),), ("chain",))
    x = _make_univariate_data(num_rows, num_components)
    sample = functools.partial(js.mixture.gibbs, num_chains=num_chains, mesh=mesh)
    posterior, timing = time_call(lambda: sample(random.key(0), x, num_components), min_repeats=2)
    draws = posterior.draws
    return _make_ess_measurement(timing, draws.weights, draws.means, draws.covariances)


def measure_nuts_ess(num_rows: int, num_components: int, num_chains: int) -> Measurement:
    """Time NUTS on the same posterior, started at the best fit so that it need not find it."""
    from numpyro.infer import NUTS, init_to_value

    x = _make_univariate_data(num_rows, num_components)
    prior = js.mixture.Prior.from_data(x, num_components)
    model = js.mixture.fit(random.key(0), x, num_components).model
    start = {
        "weights": model.weights,
        "unit_means": (model.means - prior.mean) / jnp.sqrt(prior.scale),
        "unit_variances": model.covariances[:, 0] / prior.scale,
    }
    kernel = NUTS(js.mixture.numpyro_model, init_strategy=init_to_value(values=start))
    draws, timing = time_nuts(kernel, (x, num_components, prior), num_chains)
    return _make_ess_measurement(timing, draws["weights"], draws["means"], draws["covariances"])
