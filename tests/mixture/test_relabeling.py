"""The matching of components and the relabeling of draws, in their CPU and GPU forms."""

import contextlib
import functools
import itertools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import linear_sum_assignment

from bench.gpu_program.compiler import simulate_gpu
from jaxstat._core.execution import Executor
from jaxstat.mixture import GaussianMixture
from jaxstat.mixture._gaussian.conversion import convert_covariance
from jaxstat.mixture._gaussian.divergence import sum_whitened_squares_fused
from jaxstat.mixture._gibbs.relabeling import relabel_draws
from jaxstat.mixture._model.matching import MAX_UNROLLED_COLUMNS, solve_assignment
from tests import support

NUM_MATRICES = 300
EXECUTOR = Executor(memory_budget=2**20)
SOLVERS = {
    platform: jax.jit(jax.vmap(functools.partial(solve_assignment, platform=platform)))
    for platform in ("cpu", "gpu")
}
for_each_solver = pytest.mark.parametrize(
    ("platform", "size"), list(itertools.product(SOLVERS, [2, MAX_UNROLLED_COLUMNS]))
)


def match_in_numpy(costs, priorities):
    order = np.full(len(costs), -1)
    for column in np.argsort(-priorities, stable=True):
        free_rows = np.flatnonzero(order < 0)
        order[free_rows[costs[free_rows, column].argmin()]] = column
    pairs = list(itertools.combinations(range(len(costs)), 2))
    while True:
        permuted_costs = costs[:, order]
        gains = [
            permuted_costs[a, a]
            + permuted_costs[b, b]
            - permuted_costs[a, b]
            - permuted_costs[b, a]
            for a, b in pairs
        ]
        if not max(gains) > 0:
            return order
        a, b = pairs[np.argmax(gains)]
        order[[a, b]] = order[[b, a]]


@for_each_solver
def test_matching_follows_the_greedy_and_swap_rules(platform, size):
    rng = np.random.default_rng(0)
    # Small integers give ties and exact sums.
    costs = rng.integers(0, 20, (NUM_MATRICES, size, size)).astype(np.float32)
    priorities = rng.integers(0, 4, (NUM_MATRICES, size)).astype(np.float32)
    priorities[::7, 0] = -np.inf
    classes = np.arange(size) % 2
    costs[::3, classes[:, None] != classes] = np.inf
    expected = list(map(match_in_numpy, costs, priorities))
    assert_array_equal(SOLVERS[platform](costs, priorities), expected)
    orders = SOLVERS[platform](np.full_like(costs, np.nan), np.full_like(priorities, np.nan))
    assert (np.sort(orders) == np.arange(size)).all()


@for_each_solver
@pytest.mark.parametrize(("noise", "min_fraction_optimal"), [(0.05, 1), (1, 0.85)])
def test_matching_agrees_with_the_hungarian_algorithm(platform, size, noise, min_fraction_optimal):
    """Pair swaps miss some longer cycles, where draws are as dispersed as the components."""
    rng = np.random.default_rng(0)
    references = rng.normal(size=(NUM_MATRICES, size, 2))
    draws = rng.normal(references, noise)[:, rng.permutation(size)]
    costs = ((references[:, :, None] - draws[:, None]) ** 2).sum(-1).astype(np.float32)
    orders = np.asarray(SOLVERS[platform](costs, rng.random((NUM_MATRICES, size), np.float32)))
    is_optimal = (orders == [linear_sum_assignment(matrix)[1] for matrix in costs]).all(1)
    assert is_optimal.mean() >= (1 if size == 2 else min_fraction_optimal)


def test_fused_whitening_matches_a_float64_product():
    rng = np.random.default_rng(0)
    columns = rng.normal(size=(2, 5, 3))
    triangular, diagonal = np.tril(rng.normal(size=(2, 5, 5))), rng.normal(size=(2, 5, 1))
    cases = [
        (triangular, triangular @ columns),
        (diagonal, diagonal * columns),
        (diagonal[:, :1], diagonal[:, :1] * columns),
    ]
    for whitening, product in cases:
        actual = jax.jit(sum_whitened_squares_fused)(whitening, columns)
        assert_allclose(actual, (product**2).sum(1), rtol=1e-5)


def make_permuted_draws(means, covariances):
    """Return noisy `(3, 100)` draws in random orders, and their means in the given order."""
    rng, shape = np.random.default_rng(0), (3, 100, len(means))
    weights = rng.dirichlet([500] * len(means), shape[:2])
    means = rng.normal(means, 0.02, (*shape, 2))
    covariances = rng.normal(1, 0.01, (*shape, 1, 1)) * covariances
    orders = rng.permuted(np.broadcast_to(np.arange(shape[2]), shape), axis=2)
    index = *np.ogrid[:3, :100, :1][:2], orders
    return GaussianMixture(weights[index], means[index], covariances[index]), means


def assert_has_one_order(draws, expected_means):
    means = np.asarray(draws.means)
    order = np.abs(means[0, 0, :, None] - expected_means[0, 0]).sum(-1).argmin(1)
    assert_allclose(means, expected_means[:, :, order], atol=1e-6)


@pytest.mark.parametrize("context", [contextlib.nullcontext, simulate_gpu], ids=["cpu", "gpu"])
def test_relabeling_separates_components_that_differ_only_in_correlation(context):
    covariances = np.eye(2) + np.multiply.outer([-0.9, -0.5, 0, 0.5, 0.9], 1 - np.eye(2))
    draws, means = make_permuted_draws(np.zeros((5, 2)), covariances)
    with context():
        assert_has_one_order(relabel_draws(draws, np.ones(5), EXECUTOR), means)


@pytest.mark.parametrize("covariance", ["tied", "spherical"])
def test_relabeling_sorts_restricted_covariance_types_by_their_means(covariance):
    covariances = np.multiply.outer([1, 2, 3], np.eye(2))
    covariances = support.restrict_covariances(covariances, np.ones(3), covariance)
    draws, means = make_permuted_draws([[-5, 0], [0, 1], [5, 0]], covariances)
    convert = jax.vmap(jax.vmap(functools.partial(convert_covariance, covariance=covariance)))
    relabeled = relabel_draws(jax.jit(convert)(draws), np.ones(3), EXECUTOR)
    assert_allclose(relabeled.means, means, atol=1e-6)
