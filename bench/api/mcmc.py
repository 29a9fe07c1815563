"""Diagnostics against ArviZ, and a user-defined sampler against a plain `scan`."""

from collections.abc import Callable
from functools import partial

import jax
import numpy as np

import jaxstat as js
from bench.api import Baselines, Call, Inputs, TimedCall, define_inputs

type State = dict[str, jax.Array]


@define_inputs("{:,} chains of {:,} draws of {} scalars")
def _make_draws(num_chains: int, num_draws: int, num_scalars: int) -> Inputs:
    noise = np.random.default_rng(0).standard_normal(
        (num_chains, num_draws + 1, num_scalars), np.float32
    )
    return {"draws": noise[:, 1:] + noise[:, :-1], "num_chains": num_chains, "num_draws": num_draws}


def _make_arviz_baseline(name: str, **options: object) -> Baselines:
    def prepare(draws: np.ndarray) -> TimedCall:
        import arviz

        data = arviz.convert_to_dataset(draws)
        return lambda: getattr(arviz, name)(data, **options)["x"].values

    return {"ArviZ": prepare}


def _make_conditional(other: str) -> Callable[..., jax.Array]:
    return lambda key, state, rho: rho * state[other] + 0.6 * jax.random.normal(key)


def _run_gibbs(key: jax.Array, num_chains: int, num_draws: int) -> jax.Array:
    kernel = js.mcmc.gibbs({"a": CONDITIONAL_ON["b"], "b": CONDITIONAL_ON["a"]})
    options = {"num_chains": num_chains, "num_warmup": 0, "num_draws": num_draws}
    return js.mcmc.run(key, kernel, {"a": 0.0, "b": 0.0}, data=0.8, **options).draws["a"]


def _numpyro_model() -> None:
    import numpyro
    from numpyro.distributions import Normal

    numpyro.sample("a", Normal(0, 1))


def _prepare_scan(key: jax.Array, num_chains: int, num_draws: int) -> TimedCall:
    """Include NumPyro's R-hat, since `mcmc.run` computes one too."""
    from numpyro.diagnostics import split_gelman_rubin

    def step(state: State, keys: jax.Array) -> tuple[State, State]:
        state = state | {"a": CONDITIONAL_ON["b"](keys[0], state, 0.8)}
        state = state | {"b": CONDITIONAL_ON["a"](keys[1], state, 0.8)}
        return state, state

    def sample_chain(key: jax.Array) -> State:
        return jax.lax.scan(step, {"a": 0.0, "b": 0.0}, jax.random.split(key, (num_draws, 2)))[1]

    def call() -> jax.Array:
        draws = sample_chains(jax.random.split(key, num_chains))
        jax.tree.map(split_gelman_rubin, jax.device_get(draws))
        return draws["a"]

    sample_chains = jax.jit(jax.vmap(sample_chain))
    return call


CONDITIONAL_ON = {name: _make_conditional(name) for name in "ab"}
SIZES = [(4, 501, 3), (33, 2001, 41)]
CALLS = [
    Call(
        "rhat", _make_draws, SIZES, lambda draws: js.mcmc.rhat(draws), _make_arviz_baseline("rhat")
    ),
    *(
        Call(
            f'ess("{method}")',
            _make_draws,
            SIZES,
            partial(lambda method, draws: js.mcmc.ess(draws, method), method),
            _make_arviz_baseline(
                "ess", method=method, **{"prob": (0.05, 0.95)} if method == "tail" else {}
            ),
            extract_output=np.log,
        )
        for method in ("bulk", "tail")
    ),
    Call(
        "mcse",
        _make_draws,
        SIZES,
        lambda draws: js.mcmc.mcse(draws),
        _make_arviz_baseline("mcse"),
        extract_output=np.log,
    ),
    Call(
        "nested_rhat",
        _make_draws,
        [(12, 11, 3), (99_999, 5, 7)],
        lambda draws: js.mcmc.nested_rhat(draws, 3),
    ),
    Call(
        "run",
        _make_draws,
        [(1, 9001, 2), (100_000, 101, 2)],
        _run_gibbs,
        {"scan and vmap": _prepare_scan},
        0.1,
        np.std,
    ),
    Call(
        "cross_check",
        _make_draws,
        SIZES[:1],
        lambda key, draws: (
            js.mcmc.cross_check(key, {"a": draws[..., 0] / 2**0.5}, _numpyro_model).scores
        ),
        use_jit=False,
    ),
]
