"""The mixture's cases: each captures the program in which an eager public call takes its steps."""

import functools
from unittest import mock

import jax
import numpy as np

import jaxstat as js
from bench.gpu_program.compiler import Program, capture_first_program, capture_program
from bench.synthetic_data import make_clusters
from jaxstat._core.execution import loop, mesh
from jaxstat.mixture._api import gibbs
from jaxstat.mixture._em import single_start


def capture_em(num_rows: int, dim: int, num_components: int) -> Program:
    """EM to convergence from a given start."""
    x, parameters = make_clusters(num_rows, dim, num_components)
    start = js.mixture.GaussianMixture(*parameters)
    return capture_first_program(
        lambda: js.mixture.em(x, start), {"_run_compiled": single_start, "_run_strides": loop}
    )


def capture_fit(num_rows: int, dim: int, num_components: int) -> Program:
    """Accelerated EM from many starts."""
    x, _ = make_clusters(num_rows, dim, num_components)
    call = functools.partial(js.mixture.fit, jax.random.key(0), x, num_components)
    return capture_first_program(call, {"_run_strides": loop})


def capture_sweeps(num_rows: int, dim: int, num_components: int, num_chains: int = 1024) -> Program:
    """Plain Gibbs sweeps from a given start."""
    x, parameters = make_clusters(num_rows, dim, num_components)
    return _capture_sampler(x, num_components, num_chains, js.mixture.GaussianMixture(*parameters))


def capture_gibbs(num_rows: int, dim: int, num_components: int, num_chains: int = 1024) -> Program:
    """The default sampler, with its jumps between modes."""
    return _capture_sampler(
        make_clusters(num_rows, dim, num_components)[0], num_components, num_chains, None
    )


def _capture_sampler(
    x: np.ndarray, num_components: int, num_chains: int, start: js.mixture.GaussianMixture | None
) -> Program:
    # Every prior gives the same program, and the default one would need a fit on this machine.
    dim = x.shape[1]
    prior = js.mixture.Prior(1, np.zeros(dim), 0.01, dim + 4, 1)
    options = {"prior": prior, "start": start, "num_chains": num_chains}
    call = functools.partial(js.mixture.gibbs, jax.random.key(0), x, num_components, **options)
    # Precompilation would compile for this machine's CPU.
    with mock.patch.object(gibbs, "precompile_run"):
        return capture_program(call, mesh, "_run_donating")
