"""The identities that the algorithms assume of every `ComponentFamily`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, special

from jaxstat._core.numerics.double_word import DoubleWord
from jaxstat.mixture import GaussianMixture, Prior
from jaxstat.mixture._data.column_statistics import build_dataset
from jaxstat.mixture._data.validation import validate_input
from jaxstat.mixture._gaussian.conjugate import broadcast_prior
from jaxstat.mixture._gaussian.conversion import convert_covariance
from jaxstat.mixture._model.expectation import compute_expected_statistics
from jaxstat.mixture._model.ordering import permute_components
from jaxstat.mixture._protocol import get_family
from tests import support
from tests.mixture.poisson_family import DirichletGamma, PoissonMixture

WEIGHTS = np.float32([0.2, 0.3, 0.5])
RATES = np.float32([[2, 6], [5, 3], [9, 8]])
ROWS = np.random.default_rng(0).poisson(RATES[np.arange(64) % 3]).astype(np.float32)
PERMUTATION = np.array([2, 0, 1])


def make_model_and_prior(name):
    if name == "poisson":
        prior = DirichletGamma(*(np.full(shape, 2, np.float32) for shape in (3, (3, 2), (3, 1))))
        return jax.device_put((PoissonMixture(np.log(WEIGHTS), RATES), prior))
    covariances = RATES[:, None] * np.eye(2) + 1
    model = convert_covariance(GaussianMixture(WEIGHTS, RATES, covariances), name)
    return model, broadcast_prior(Prior(2, [5, 5], 0.1, 4, 2), name, 3)


def flatten_parameters(model):
    """Return all leaves as one vector, with the two words of each double word added."""
    leaves = jax.tree.leaves(model, is_leaf=lambda node: isinstance(node, DoubleWord))
    return ravel_pytree([x.rounded() if isinstance(x, DoubleWord) else x for x in leaves])[0]


@jax.jit
def evaluate_family(model, prior, dataset):
    """Return the quantities under test, from one program per family."""
    family, rows = get_family(model), dataset.rows
    update_posterior = functools.partial(family.update_posterior, prior, dataset=dataset)
    log_joint = family.compute_log_joint(model, rows)
    responsibilities = jax.nn.softmax(log_joint, 0)
    halves = [
        family.accumulate_statistics(model, rows[:, half], responsibilities[:, half])
        for half in (np.s_[:32], np.s_[32:])
    ]
    statistics, log_likelihood = compute_expected_statistics(model, dataset)
    posterior = update_posterior(statistics)
    mode = posterior.mode()

    coordinates = family.make_coordinates(model)
    origin, point = coordinates.encode(model), coordinates.encode(mode)
    nearby = coordinates.decode(0.1 * point)
    self_divergence = family.make_divergence(model)(model).trace()

    def compute_objectives(step_length):
        """Return the expected log posterior, directly and as the density of `posterior`."""
        other = coordinates.decode(step_length * point)
        expected_log_joint = (responsibilities * family.compute_log_joint(other, rows)).sum()
        log_prior = family.compute_log_prior(prior, other)
        return expected_log_joint + log_prior, family.compute_log_prior(posterior, other)

    return {
        "log_joint": log_joint,
        "log_likelihood": log_likelihood.rounded(),
        "model": flatten_parameters(model),
        "mode": flatten_parameters(mode),
        "summed_mode": flatten_parameters(update_posterior(family.sum_statistics(halves)).mode()),
        "objectives": jax.vmap(compute_objectives)(jnp.linspace(0, 2, 21)),
        "origin": origin,
        "decoded_mode": flatten_parameters(coordinates.decode(point)),
        "jacobian": jax.jacfwd(lambda point: flatten_parameters(coordinates.decode(point)))(origin),
        "distance": coordinates.compute_distance(nearby),
        "divergence": family.make_divergence(nearby)(model).trace() - self_divergence,
        "costs": family.make_divergence(model)(permute_components(model, PERMUTATION)),
        "average": flatten_parameters(
            family.average_models(jax.tree.map(lambda x: jnp.stack([x, x]), mode), model)
        ),
    }


@pytest.fixture(scope="module")
def dataset():
    return build_dataset(validate_input(ROWS))


@pytest.fixture(scope="module", params=["poisson", *support.COVARIANCE_TYPES])
def model_and_prior(request):
    return make_model_and_prior(request.param)


@pytest.fixture(scope="module")
def results(model_and_prior, dataset):
    return jax.device_get(evaluate_family(*model_and_prior, dataset))


def test_pass_over_data_matches_density_and_summed_statistics(results):
    expected = special.logsumexp(results["log_joint"], 0).sum()
    assert_allclose(results["log_likelihood"], expected, rtol=1e-5)
    assert_allclose(results["mode"], results["summed_mode"], atol=1e-5)


def test_posterior_is_conjugate_and_mode_maximizes_it(results):
    expected_log_posterior, log_density = results["objectives"]
    assert np.ptp(expected_log_posterior - log_density) < 1e-3
    assert expected_log_posterior.argmax() == 10  # The step length is 1 at the mode.


def test_coordinates_are_centered_and_invertible(results):
    assert_allclose(results["origin"], 0, atol=1e-6)
    assert_allclose(results["decoded_mode"], results["mode"], atol=1e-5)


def test_distance_approximates_kullback_leibler_divergence(results):
    assert_allclose(results["distance"], results["divergence"], rtol=0.05)


def test_parameter_count_is_the_rank_of_the_coordinates(model_and_prior, results):
    jacobian = results["jacobian"].reshape(len(results["model"]), -1)
    num_parameters = get_family(model_and_prior[0]).count_parameters(3, 2)
    assert np.linalg.matrix_rank(jacobian, tol=1e-4) == num_parameters


def test_divergence_identifies_a_permutation(results):
    _, columns = optimize.linear_sum_assignment(results["costs"])
    assert_array_equal(PERMUTATION[columns], [0, 1, 2])


def test_average_of_equal_models_is_that_model(results):
    assert_allclose(results["average"], results["mode"], atol=1e-4)


def test_starts_samples_and_modes_have_equal_shapes(model_and_prior, dataset):
    model, prior = model_and_prior
    seed_rows = DoubleWord(jnp.asarray(RATES), jnp.asarray(0 * RATES))
    initialize_model = get_family(prior).initialize_model
    models = [
        jax.eval_shape(initialize_model, model.log_weights, seed_rows, dataset.iqr, dataset),
        jax.eval_shape(prior.sample, jax.random.key(0)),
        jax.eval_shape(prior.mode),
    ]
    for other in models:
        assert jax.tree.structure(other) == jax.tree.structure(model)
        assert [x.shape for x in jax.tree.leaves(other)] == [
            x.shape for x in jax.tree.leaves(model)
        ]
    assert {len(leaf) for leaf in jax.tree.leaves((model, prior))} <= {1, 3}
