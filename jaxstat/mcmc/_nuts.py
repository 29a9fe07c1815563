"""NumPyro's NUTS on many chains, started from specified values of a model's sites."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from jaxstat._core.execution import Executor, derive_item_keys, make_executor, map_items
from jaxstat._core.pytree import tree_index
from jaxstat._core.types import HostOrDeviceArray
from jaxstat._core.user_code.callables import StaticValue, make_static_value
from jaxstat._core.user_code.programs import call_with_copied_constants

TARGET_ACCEPTANCE_RATE = 0.9

type Sites = Mapping[str, HostOrDeviceArray]


@dataclasses.dataclass(frozen=True, kw_only=True)
class NutsConfig:
    num_chains: int
    num_warmup: int
    num_draws: int


class NutsOutput(NamedTuple):
    """Both fields have leading chain and draw axes."""

    sites: Sites
    is_divergent: HostOrDeviceArray


@dataclasses.dataclass(frozen=True)
class _StaticModel:
    """A user's model, which is called directly because NumPyro's handlers need its side effects."""

    model: StaticValue

    def __call__(self) -> None:
        self.model.current()


def make_static_model(model: Callable[[], object], key: Array, draw: Sites) -> Partial:
    """Return `model` as a pytree that equals another only if their traced densities are equal."""

    def evaluate_sites(key: Array, values: Sites) -> dict[tuple[str, str], Array]:
        trace = _trace_model(model, key, values)
        outputs = {(name, "unconstrained"): value for name, value in _unconstrain(trace).items()}
        for name, site in trace.items():
            if site["type"] == "sample":
                scale = 1 if site["scale"] is None else site["scale"]
                outputs[name, "density"] = scale * site["fn"].log_prob(site["value"])
            elif site["type"] == "deterministic":
                outputs[name, "value"] = jax.tree.map(jnp.asarray, site["value"])
        return outputs

    with _use_numpyro_settings():
        return Partial(_StaticModel(make_static_value(model, key, draw, probe=evaluate_sites)))


def run_nuts(
    key: Array, starts: Sites, model: Partial, config: NutsConfig, thin: int
) -> NutsOutput:
    """Run one chain from each of `starts`, with `thin` steps per draw."""
    executor = make_executor(key)
    # Under `vmap` every chain waits for the deepest tree, which only pays on an accelerator.
    batch_size = 1 if executor.get_device(key).platform == "cpu" else config.num_chains
    with _use_numpyro_settings():
        return _sample_chains(key, starts, model, thin, config, executor, batch_size)


@contextlib.contextmanager
def _use_numpyro_settings() -> Iterator[None]:
    """NumPyro promotes ranks and fails the key reuse check, whatever the caller has set."""
    with (
        jax.default_matmul_precision("highest"),
        jax.numpy_rank_promotion("allow"),
        jax.debug_key_reuse(False),
    ):
        yield


def _trace_model(model: Callable, key: Array, values: Sites) -> dict[str, dict]:
    """Return NumPyro's trace at `values`. Other sites get NumPyro's default initialization."""
    from numpyro import handlers
    from numpyro.infer import init_to_value

    seeded = handlers.seed(model, key)
    substituted = handlers.substitute(seeded, substitute_fn=init_to_value(values=values))
    return handlers.trace(substituted).get_trace()


def _unconstrain(trace: dict[str, dict]) -> dict[str, Array]:
    from numpyro.distributions.transforms import biject_to

    values = {}
    for name, site in trace.items():
        if site["type"] == "sample" and not site["is_observed"]:
            if site["fn"].support.is_discrete:
                raise ValueError(f"NUTS cannot sample the discrete site {name!r}: marginalize it.")
            values[name] = biject_to(site["fn"].support).inv(site["value"])
    return values


@functools.partial(jax.jit, static_argnames=("config", "executor", "batch_size"))
def _sample_chains(
    key: Array,
    starts: Sites,
    model: Callable,
    thin: Array,
    config: NutsConfig,
    executor: Executor,
    batch_size: int,
) -> NutsOutput:
    from numpyro.infer import NUTS
    from numpyro.infer.hmc import HMCState
    from numpyro.infer.util import constrain_fn, potential_energy

    def compute_potential(values: Sites) -> Array:
        return call_with_copied_constants(lambda: potential_energy(model, (), {}, values))

    def constrain(values: Sites) -> Sites:
        return call_with_copied_constants(
            lambda: constrain_fn(model, (), {}, values, return_deterministic=True)
        )

    def sample_chain(key_and_start: tuple[Array, Sites]) -> NutsOutput:
        chain_key, start = key_and_start
        prior_key, nuts_key = jax.random.split(chain_key)
        unconstrained_start = call_with_copied_constants(
            lambda: _unconstrain(_trace_model(model, prior_key, start))
        )
        kernel = NUTS(potential_fn=compute_potential, target_accept_prob=TARGET_ACCEPTANCE_RATE)

        def sample_draw(state: HMCState, index: Array) -> tuple[HMCState, NutsOutput]:
            num_steps = jnp.where(index < config.num_warmup, 1, thin)
            state = jax.lax.fori_loop(
                0, num_steps, lambda _, state: kernel.sample(state, (), {}), state
            )
            return state, NutsOutput(state.z, state.diverging)

        state = kernel.init(nuts_key, config.num_warmup, unconstrained_start, (), {})
        _, draws = jax.lax.scan(
            sample_draw, state, jnp.arange(config.num_warmup + config.num_draws)
        )
        draws = tree_index(draws, slice(config.num_warmup, None))
        return NutsOutput(jax.vmap(constrain)(draws.sites), draws.is_divergent)

    items = derive_item_keys(key, config.num_chains), starts
    return map_items(sample_chain, items, executor, batch_size=batch_size)
