"""The methods of a mixture and of its posterior."""

import tempfile
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import jax
import numpy as np

import jaxstat as js
from bench.api import Baselines, Call, Inputs, TimedCall, define_inputs, ignore_result
from bench.synthetic_data import insert_missing_values, make_clusters

if TYPE_CHECKING:
    from gmmx import GaussianMixtureModelJax
    from sklearn.mixture import GaussianMixture


@define_inputs("N = {:,}, D = {}, K = {}")
def _make_mixture_inputs(num_rows: int, dim: int, num_components: int) -> Inputs:
    x, start = make_clusters(num_rows, dim, num_components)
    factors = np.eye(dim) + np.random.default_rng(0).normal(size=(num_components, dim, dim)) / (
        4 * dim
    )
    model = js.mixture.GaussianMixture(
        np.full(num_components, 1 / num_components), start.means, factors @ factors.mT
    )
    prior = js.mixture.Prior(1, np.zeros(dim), 0.01, dim + 4, 1)
    sizes = {"num_rows": num_rows, "num_components": num_components}
    return {
        "x": x,
        "incomplete_x": insert_missing_values(x, 0.1),
        "model": model,
        "prior": prior,
    } | sizes


@define_inputs("N = {:,}, D = {}, K = {}")
def _make_posterior_inputs(num_rows: int, dim: int, num_components: int) -> Inputs:
    inputs = _make_mixture_inputs.make_inputs(num_rows, dim, num_components)
    options = {"prior": inputs["prior"], "start": inputs["model"], "num_warmup": 50}
    posterior = js.mixture.gibbs(jax.random.key(1), inputs["x"][:997], num_components, **options)
    return inputs | {"posterior": posterior}


def _convert_to_sklearn(model: js.mixture.GaussianMixture) -> "GaussianMixture":
    from sklearn.mixture import GaussianMixture

    baseline = GaussianMixture(model.num_components, random_state=0)
    baseline.means_, baseline.covariances_ = (
        np.asarray(model.means),
        np.asarray(model.covariances),
    )
    baseline.weights_ = np.full(model.num_components, 1 / model.num_components)
    baseline.precisions_cholesky_ = np.linalg.inv(np.linalg.cholesky(baseline.covariances_)).mT
    return baseline


def _convert_to_gmmx(model: js.mixture.GaussianMixture) -> "GaussianMixtureModelJax":
    from gmmx import GaussianMixtureModelJax

    return GaussianMixtureModelJax.from_squeezed(model.means, model.covariances, model.weights)


def _make_method_baselines(method: str, gmmx_function: Callable[..., jax.Array]) -> Baselines:
    return {
        "scikit-learn": lambda model, x: partial(getattr(_convert_to_sklearn(model), method), x),
        "gmmx": lambda model, x: partial(jax.jit(gmmx_function), _convert_to_gmmx(model), x),
    }


def _make_numpyro_baseline(reduce: Callable[[jax.Array], jax.Array]) -> Baselines:
    """Evaluate NumPyro's mixture on 4,000 of the draws, in batches."""

    def prepare(posterior: js.mixture.Posterior, x: np.ndarray) -> TimedCall:
        draws = jax.tree.map(lambda a: a[:, ::16].reshape(-1, *a.shape[2:]), posterior.draws)

        def predict(draws: js.mixture.GaussianMixture, x: jax.Array) -> jax.Array:
            log_joint = jax.lax.map(
                lambda draw: draw.to_numpyro().component_log_probs(x), draws, batch_size=8
            )
            return reduce(log_joint)

        return partial(jax.jit(predict), draws, x)

    return {"NumPyro": prepare}


def _prepare_arviz_summary(posterior: js.mixture.Posterior) -> TimedCall:
    import arviz

    return partial(arviz.summary, posterior.to_arviz(), round_to="none")


def _compute_potential(x: jax.Array, num_components: int, prior: js.mixture.Prior) -> object:
    from numpyro.infer.util import initialize_model

    arguments = {"model_args": (x, num_components, prior)}
    return initialize_model(jax.random.key(0), js.mixture.numpyro_model, **arguments).param_info


def _run_hybrid_sampler(x: np.ndarray, num_components: int, prior: js.mixture.Prior) -> jax.Array:
    """Sample a shift of the rows by NUTS, and their mixture by Gibbs."""
    import numpyro
    from numpyro.distributions import Normal
    from numpyro.infer import MCMC, NUTS

    def model() -> None:
        rows = x - numpyro.sample("shift", Normal(0, 1))
        numpyro.sample(
            "rows", js.mixture.numpyro_prior(num_components, prior).to_numpyro(), obs=rows
        )

    kernel = js.mixture.numpyro_gibbs(
        NUTS(model), lambda sites: x - sites["shift"], num_components, prior
    )
    sampler = MCMC(kernel, num_warmup=200, num_samples=500, progress_bar=False)
    sampler.run(jax.random.key(0))
    return sampler.get_samples()["shift"]


def _save_and_load(posterior: js.mixture.Posterior) -> js.mixture.Posterior:
    with tempfile.TemporaryDirectory() as directory:
        js.save(f"{directory}/posterior.npz", posterior)
        return js.load(f"{directory}/posterior.npz")


SMALL, LARGE, HIGH_DIMENSIONAL, MANY_COMPONENTS = (
    (1001, 2, 3),
    (300_007, 13, 11),
    (20_011, 128, 5),
    (50_021, 3, 256),
)
EXTREME_SIZES, POSTERIOR_SIZES = [SMALL, (100_003, 7, 5)], [(203, 1, 3), (5003, 5, 4)]
CALLS = [
    Call(
        "log_prob",
        _make_mixture_inputs,
        [SMALL, LARGE, HIGH_DIMENSIONAL, MANY_COMPONENTS],
        lambda model, x: model.log_prob(x),
        _make_method_baselines(
            "score_samples", lambda baseline, x: baseline.score_samples(x).ravel()
        ),
    ),
    Call(
        "responsibilities",
        _make_mixture_inputs,
        [SMALL, LARGE],
        lambda model, x: model.responsibilities(x),
        _make_method_baselines(
            "predict_proba", lambda baseline, x: baseline.predict_proba(x)[..., 0, 0]
        ),
    ),
    Call(
        "predict",
        _make_mixture_inputs,
        [SMALL, LARGE],
        lambda model, x: model.predict(x),
        _make_method_baselines("predict", lambda baseline, x: baseline.predict(x)),
        extract_output=np.mean,
    ),
    Call(
        "sample",
        _make_mixture_inputs,
        [SMALL, LARGE, HIGH_DIMENSIONAL],
        lambda key, model, num_rows: model.sample(key, num_rows),
        {
            "scikit-learn": lambda model, num_rows: (
                lambda: _convert_to_sklearn(model).sample(num_rows)[0]
            )
        },
        0.1,
        lambda rows: np.log(np.asarray(rows, float).std(0)),
    ),
    Call(
        "impute",
        _make_mixture_inputs,
        EXTREME_SIZES,
        lambda model, incomplete_x: model.impute(incomplete_x),
    ),
    Call(
        "condition",
        _make_mixture_inputs,
        EXTREME_SIZES,
        lambda model, x: model.condition(0, x[:, 0]).log_weights,
    ),
    Call(
        "statistics",
        _make_mixture_inputs,
        EXTREME_SIZES,
        lambda model, x: js.mixture.statistics(model, x).means,
    ),
    Call(
        "sweep",
        _make_mixture_inputs,
        EXTREME_SIZES,
        lambda key, model, x, prior: js.mixture.sweep(key, model, x, prior).log_weights,
    ),
    Call(
        "Prior.from_data",
        _make_mixture_inputs,
        EXTREME_SIZES,
        lambda x, num_components: js.mixture.Prior.from_data(x, num_components),
        extract_output=ignore_result,
        use_jit=False,
    ),
    Call(
        "numpyro_model",
        _make_mixture_inputs,
        EXTREME_SIZES,
        jax.jit(_compute_potential, static_argnames="num_components"),
        extract_output=ignore_result,
        use_jit=False,
    ),
    Call(
        "numpyro_gibbs",
        _make_mixture_inputs,
        POSTERIOR_SIZES[:1],
        _run_hybrid_sampler,
        use_jit=False,
    ),
    Call(
        "log_evidence",
        _make_mixture_inputs,
        POSTERIOR_SIZES[:1],
        lambda key, x, num_components, prior: (
            js.mixture.log_evidence(key, x, num_components, prior=prior).value
        ),
        use_jit=False,
    ),
    Call(
        "cross_check",
        _make_posterior_inputs,
        POSTERIOR_SIZES[:1],
        lambda key, x, posterior: js.mixture.cross_check(key, x, posterior).scores,
        use_jit=False,
    ),
    Call(
        "Posterior.summary",
        _make_posterior_inputs,
        POSTERIOR_SIZES,
        lambda posterior: posterior.summary(),
        {"ArviZ": _prepare_arviz_summary},
        extract_output=lambda table: np.sort(table["r_hat"]),
        use_jit=False,
    ),
    Call(
        "Posterior.to_arviz",
        _make_posterior_inputs,
        POSTERIOR_SIZES,
        lambda posterior: posterior.to_arviz(log_likelihood=True, thin=8),
        extract_output=ignore_result,
        use_jit=False,
    ),
    Call(
        "Posterior.log_prob",
        _make_posterior_inputs,
        POSTERIOR_SIZES,
        lambda posterior, x: posterior.log_prob(x),
        _make_numpyro_baseline(
            lambda log_joint: jax.nn.logsumexp(log_joint, (0, 2)) - np.log(len(log_joint))
        ),
        0.01,
        np.mean,
    ),
    Call(
        "Posterior.responsibilities",
        _make_posterior_inputs,
        POSTERIOR_SIZES,
        lambda posterior, x: posterior.responsibilities(x),
        _make_numpyro_baseline(lambda log_joint: jax.nn.softmax(log_joint).mean(0)),
        0.03,
    ),
    Call(
        "Posterior.density_interval",
        _make_posterior_inputs,
        POSTERIOR_SIZES,
        lambda posterior, x: posterior.density_interval(x),
    ),
    Call(
        "Posterior.impute",
        _make_posterior_inputs,
        POSTERIOR_SIZES,
        lambda posterior, incomplete_x: posterior.impute(incomplete_x[:503]),
    ),
    Call(
        "Posterior.coclustering",
        _make_posterior_inputs,
        POSTERIOR_SIZES,
        lambda posterior, x: posterior.coclustering(x[:2003]),
    ),
    Call(
        "Posterior.sample",
        _make_posterior_inputs,
        POSTERIOR_SIZES,
        lambda key, posterior, num_rows: posterior.sample(key, 20 * num_rows),
    ),
    Call(
        "Posterior.resume",
        _make_posterior_inputs,
        POSTERIOR_SIZES,
        lambda posterior: posterior.resume(500).max_rhat,
        use_jit=False,
    ),
    Call(
        "save, load",
        _make_posterior_inputs,
        POSTERIOR_SIZES,
        _save_and_load,
        extract_output=ignore_result,
        use_jit=False,
    ),
]
