"""The samplers with a GPU's chunks, kernels and random keys, on the default device."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.random import key
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxstat as js
from bench.gpu_program.compiler import simulate_gpu
from jaxstat._core.execution import scheduler
from jaxstat._core.numerics import linalg, philox, variates
from jaxstat._core.pytree import replace
from jaxstat.mcmc import _loop
from jaxstat.mcmc._transition import ChunkSchedule
from jaxstat.mixture import GaussianMixture, Prior
from tests import support
from tests.mixture import posterior_references as references
from tests.serialization.supplementary_values import DATA_DIRECTORY, apply

pytestmark = pytest.mark.optimized

# The minimum number of columns for which a GPU takes speculative steps.
WIDE_DIM = 10


@pytest.fixture(autouse=True, scope="module")
def _simulated_gpu():
    with simulate_gpu():
        yield


def test_philox_bits_are_those_of_jax():
    # JAX's `fold_in` returns the first output word for the counter (0, index).
    actual_key = jax.random.wrap_key_data(np.array([12345, 0], np.uint32), impl=philox.PHILOX)
    reference_key = jax.random.wrap_key_data(np.array([12345], np.uint32), impl="philox2x32")
    expected = jax.vmap(jax.random.fold_in, (None, 0))(reference_key, jnp.arange(100))
    assert_array_equal(
        jax.random.bits(actual_key, (100,), np.uint32), jax.random.key_data(expected)[:, 0]
    )


def test_related_philox_keys_give_independent_variates():
    @jax.jit
    @jax.vmap
    def sample(step):
        keys = jax.random.split(jax.random.fold_in(philox.derive_key(key(0)), step), 3)
        return jax.vmap(lambda key: jax.random.normal(key, (4,)))(keys).ravel()

    values = np.asarray(sample(jnp.arange(200_001)))
    # Each row contains all the variates of two consecutive steps.
    pairs = np.hstack([values[:-1], values[1:]])
    assert stats.kstest(values.ravel(), "norm").pvalue > 1e-3
    for transformed in (pairs, pairs**2):
        correlations = np.corrcoef(transformed.T) - np.eye(24)
        assert np.abs(correlations).max() < 4.5 / np.sqrt(len(pairs))


def test_gamma_variates_of_philox_keys_have_the_correct_distribution():
    sample = jax.jit(lambda a: variates.gamma(philox.derive_key(key(0)), jnp.full(100_000, a))[1])
    for a in (0.01, 0.7, 1.0, 3.5, 1e4):
        assert stats.kstest(np.asarray(sample(a), float), stats.loggamma(a).cdf).pvalue > 1e-3


@pytest.mark.parametrize("dim", [2, 7, 12])
@given(seed=st.integers(0, 2**31))
def test_small_matrix_forms_match_numpy(dim, seed):
    factors = np.random.default_rng(seed).normal(size=(3, dim, 2 * dim + 4))
    matrices, floor = (factors @ factors.mT).astype(np.float32), np.full((3, dim), 1e-3, np.float32)
    expected = np.linalg.cholesky(matrices.astype(float))
    for factorize in (linalg.cholesky, linalg.try_cholesky):
        assert_allclose(jax.jit(factorize)(matrices, floor), expected, atol=1e-4)
    inverse = np.asarray(jax.jit(linalg.inverse)(expected))
    assert_allclose(inverse @ expected, [np.eye(dim)] * 3, atol=1e-4)

    # A copy of column 0 has no conditional variance.
    matrices[:, -1], matrices[:, :, -1] = matrices[:, 0], matrices[:, :, 0]
    assert_allclose(jax.jit(linalg.cholesky)(matrices, floor)[:, -1, -1] ** 2, 1e-3, rtol=1e-5)
    assert np.isnan(jax.jit(linalg.try_cholesky)(matrices, floor)).any((1, 2)).all()


@given(st.integers(1, 20), st.integers(1, 60), st.integers(0, 500), st.integers(0, 500))
def test_chunks_end_at_every_period(length, period, offset, start):
    schedule, step, ends = ChunkSchedule(length, period, offset), start, set()
    while step < start + 2 * period:
        assert 1 <= schedule.count_remaining_steps(step) <= length
        ends.add(step := step + schedule.count_remaining_steps(step))
    assert {end for end in range(start + 1, step) if (end - offset) % period == 0} <= ends


def take_step(key, state, data):
    return {
        "count": state["count"] + 1,
        "position": data * state["position"] + jax.random.normal(key, (2,)),
    }


@pytest.mark.filterwarnings("ignore::jaxstat.ConvergenceWarning")
def test_chunks_store_the_draws_of_a_plain_loop(monkeypatch):
    monkeypatch.setattr(_loop, "SEGMENT_BYTES", 700)
    start = {"count": 0, "position": np.zeros(2)}
    sizes = {"num_chains": 4, "num_warmup": 37, "num_draws": 301, "thin": 3}
    run = js.mcmc.run(key(0), take_step, start, data=0.5, **sizes)
    assert _loop.choose_loop_lengths(run.sampler_state, run.plan.executor, 37, 301, 3) == (101, 16)
    run = run.resume(50)

    @jax.vmap
    def sample_noise(chain_key):
        return jax.vmap(lambda step: jax.random.normal(jax.random.fold_in(chain_key, step), (2,)))(
            jnp.arange(1090)
        )

    positions = np.array(sample_noise(run.sampler_state.keys))
    for step in range(1, 1090):
        positions[:, step] += 0.5 * positions[:, step - 1]
    assert_array_equal(run.draws["count"], np.tile(np.arange(40, 1091, 3), (4, 1)))
    assert_allclose(run.draws["position"], positions[:, 39::3], atol=1e-5)


def make_wide_problem(separation):
    rng = np.random.default_rng(0)
    mixture = support.make_random_mixture(rng, 2, WIDE_DIM, separation=separation)
    return mixture, support.draw_rows(rng, *mixture, 600)


def test_modes_have_their_posterior_mass_and_draws_ignore_host_interruptions(monkeypatch):
    x, prior = (
        references.make_three_clusters(),
        Prior([1, 30], *references.THREE_CLUSTER_HYPERPARAMETERS),
    )
    options = {"prior": prior, "num_draws": 200}
    with support.ignore_convergence_warnings():
        draws = js.mixture.gibbs(key(0), x, 2, thin=10, **options).draws
        references.assert_modes_have_posterior_mass(support.get_parameters(draws), [1, 30])
        expected = js.mixture.gibbs(key(0), x, 2, num_warmup=100, **options)

        # The host now stops the same program after every step instead of every chunk.
        count_remaining_steps = ChunkSchedule.count_remaining_steps
        monkeypatch.setattr(
            ChunkSchedule,
            "count_remaining_steps",
            lambda self, step: 1 if isinstance(step, int) else count_remaining_steps(self, step),
        )
        monkeypatch.setattr(scheduler.ChunkScheduler, "record_chunk", lambda *_: None)
        actual = js.mixture.gibbs(key(0), x, 2, num_warmup=100, **options)
    assert_array_equal(actual.draws.means, expected.draws.means)


@pytest.mark.parametrize("separation", [2, 1e5], ids=["speculative", "repeated"])
def test_sweeps_of_separated_clusters_have_the_conjugate_posterior(separation):
    mixture, x = make_wide_problem(separation)
    mean_precision, dof = 1e-14, WIDE_DIM + 4
    prior = Prior(1, np.zeros(WIDE_DIM), mean_precision, dof, 1)
    sizes = {"num_chains": 32, "num_warmup": 0, "num_draws": 100}
    with support.ignore_convergence_warnings():
        posterior = js.mixture.gibbs(
            key(0), x, 2, prior=prior, start=GaussianMixture(*mixture), **sizes
        )
    labels = support.compute_log_joint(x, *mixture).argmax(1)
    order = np.argsort(mixture[1][:, 0])
    counts, means, scatter = support.compute_moments(x, np.eye(2)[labels][:, order])
    scales = np.eye(WIDE_DIM) + scatter + mean_precision * means[:, :, None] * means[:, None]
    expected = (1 + counts) / 602, means, scales / (dof + counts - WIDE_DIM - 1)[:, None, None]
    for draws, value in zip(support.get_parameters(posterior.draws), expected, strict=True):
        assert (np.abs(draws.mean((0, 1)) - value) < 4.5 * draws.std((0, 1)) / np.sqrt(3200)).all()


def test_occupancy_of_distant_clusters_is_correct_with_every_parameter_fixed():
    mixture, x = make_wide_problem(1e5)
    options = {"start": GaussianMixture(*mixture), "fixed": ["weights", "means", "covariances"]}
    options |= {"prior": Prior(1, np.zeros(WIDE_DIM), 1, WIDE_DIM + 4, 1), "num_warmup": 0}
    with support.ignore_convergence_warnings():
        posterior = js.mixture.gibbs(key(0), x, 2, num_chains=2, num_draws=2, **options)
    assert (posterior.num_occupied == 2).all()


def test_run_saved_on_a_cpu_resumes_with_gpu_kernels():
    posterior = js.load(DATA_DIRECTORY / "version_1.npz", code={"apply": apply})["posterior"]
    state, executor = posterior.sampler_state, posterior.plan.executor
    assert executor.memory_budget > 2**30

    # Pickling, unlike `load`, keeps the platform on which the run started.
    target = replace(state.data, dataset=replace(state.data.dataset, platform="cpu"))
    dataset = _loop.specialize_state(replace(state, data=target), executor).data.dataset
    assert dataset.platform == "gpu"
    assert dataset.missing_ranges
