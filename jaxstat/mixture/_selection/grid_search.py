"""Fits for a grid of component counts and covariance types, which share compiled programs.

On data that `fit` would not subsample, every candidate gets the search of `fit`. On larger data,
most of that time would go to excess components, which converge slowly. So each candidate first gets
a preliminary search, and only those that could then become the best get a full one.
"""

import dataclasses
import math
from typing import NamedTuple, cast

import jax
import numpy as np
from jax import Array

from jaxstat._core.execution import Executor
from jaxstat._core.pytree import replace
from jaxstat.mixture._data.dataset import Dataset
from jaxstat.mixture._em.multistart import (
    SearchShape,
    build_best_fit,
    draw_initial_state,
    get_default_num_starts,
    precompile_search,
    run_rounds,
)
from jaxstat.mixture._em.multistart_loop import is_better
from jaxstat.mixture._em.result import Fit
from jaxstat.mixture._em.rounds import (
    MAX_REFINED_STARTS,
    MIN_GAIN,
    MultistartConfig,
    MultistartProblem,
    SearchState,
    refine_best,
)
from jaxstat.mixture._gaussian.covariance_structures import (
    COVARIANCE_TYPES,
    get_structure,
    is_dense,
)
from jaxstat.mixture._gaussian.distribution import GaussianMixture
from jaxstat.mixture._gaussian.family import GaussianFamily
from jaxstat.mixture._model.constraints import ModelConstraints
from jaxstat.mixture._model.expectation import get_kernel_cost
from jaxstat.mixture._model.initialization import get_subsample_size
from jaxstat.mixture._protocol import get_family

type Candidate = tuple[int, str]
"""The number of components and the covariance type."""

# Counts up to this one share a program, then those up to twice as many, and so on.
FIRST_BUCKET_SIZE = 10
# Up to this value of rows * columns², compiling each covariance type costs more than it saves.
MAX_SHARED_PROGRAM_COST = 2**24
PRELIMINARY_CONFIG = MultistartConfig(
    num_starts=8, max_steps=3, max_screening_steps=18, num_refined_starts=1
)
# A full search after a preliminary one has rounds of this many steps. Only its result is refined to
# convergence.
SHORT_ROUND_STEPS = 12
# The starts that are refined on all rows, unless the candidate is the best so far.
NUM_FULL_SEARCH_REFINED_STARTS = 2
# The nats by which a preliminary search may underestimate a log-likelihood.
PRELIMINARY_ERROR = 10


class Rank(NamedTuple):
    """The sort key of a candidate. Lower is better."""

    is_degenerate: bool
    criterion: float


@dataclasses.dataclass(frozen=True)
class CandidateResult:
    """The result of one candidate's search."""

    padded_fit: Fit[GaussianMixture]
    """On the host. Its model has the candidate's covariance type, and inactive components."""
    num_components: int
    state: SearchState
    score: float
    """The log-likelihood, minus what components gain from lying at a variance floor."""
    entropy: float
    """The cost in nats of the most probable labels for ICL, and 0 for BIC."""
    rank: Rank
    is_preliminary: bool

    @property
    def padded_num_components(self) -> int:
        return self.padded_fit.model.num_components

    def get_fit(self) -> Fit[GaussianMixture]:
        """Return the fit without its inactive components, on the device."""
        fit = self.padded_fit
        model, collapsed = jax.tree.map(
            lambda leaf: leaf[: self.num_components], (fit.model, fit.collapsed)
        )
        return jax.device_put(replace(fit, model=model, collapsed=collapsed))


def search_grid(
    key: Array,
    dataset: Dataset,
    candidates: list[Candidate],
    executor: Executor,
    *,
    use_entropy: bool = False,
    thorough: bool = False,
) -> dict[Candidate, CandidateResult]:
    """Fit every candidate, and rank it by BIC, or with `use_entropy` by ICL.

    `thorough` gives every candidate a full search.
    """
    grid = _GridSearch(key, dataset, candidates, executor, use_entropy)
    for candidate in candidates:
        grid.run_first_search(candidate, thorough)
    while unrefined_candidates := list(filter(grid.needs_full_search, candidates)):
        grid.run_second_search(
            min(unrefined_candidates, key=lambda candidate: grid.results[candidate].rank)
        )
    return grid.results


def find_best_candidate(results: dict[Candidate, CandidateResult]) -> Candidate:
    """Return the candidate with the lowest criterion, among the nondegenerate ones if any."""
    return min(results, key=lambda candidate: results[candidate].rank)


def compute_padded_sizes(sizes: list[int]) -> dict[int, int]:
    """Map each number of components to the largest one in its bucket."""
    buckets = {size: max(math.ceil(math.log2(size / FIRST_BUCKET_SIZE)), 0) for size in sizes}
    return {size: max(n for n in sizes if buckets[n] == buckets[size]) for size in sizes}


class _GridSearch:
    def __init__(
        self,
        key: Array,
        dataset: Dataset,
        candidates: list[Candidate],
        executor: Executor,
        use_entropy: bool,
    ) -> None:
        self.key, self.dataset, self.executor = key, dataset, executor
        self.use_entropy, self.log_num_rows = use_entropy, math.log(dataset.total_weight)
        self.padded_sizes = compute_padded_sizes([size for size, _ in candidates])
        can_share_program = dataset.num_rows * dataset.dim**2 <= MAX_SHARED_PROGRAM_COST
        self.shares_program = (
            can_share_program and len({covariance for _, covariance in candidates}) > 1
        )
        self.results: dict[Candidate, CandidateResult] = {}
        self.initial_states: dict[SearchShape, dict[int, tuple[SearchState, Dataset]]] = {}

    def run_first_search(self, candidate: Candidate, thorough: bool) -> None:
        size, _ = candidate
        is_preliminary = size > 1 and not thorough and self._is_subsampled(size)
        config = MultistartConfig(1 if size == 1 else self._get_num_starts(size))
        search, state = self._prepare(candidate, PRELIMINARY_CONFIG if is_preliminary else config)
        state = run_rounds(search, state, use_moves=not is_preliminary)
        self._store_result(candidate, search, state, is_preliminary)

    def needs_full_search(self, candidate: Candidate) -> bool:
        """Whether it neighbors the best, or would be best with the score of one more component."""
        if not self.results[candidate].is_preliminary:
            return False
        (size, covariance), best = candidate, find_best_candidate(self.results)
        get_index = sorted(self.padded_sizes).index
        if covariance == best[1] and abs(get_index(size) - get_index(best[0])) <= 1:
            return True
        if covariance == "spherical" and get_index(size) == get_index(best[0]) + 1:
            # The best may fit better than spherical components by covering two clusters as one.
            gain = self.results[best].score - self.results[best[0], covariance].score
            if gain > PRELIMINARY_ERROR:
                return True
        nested_types = COVARIANCE_TYPES if covariance == "full" else (covariance, "spherical")
        max_score = PRELIMINARY_ERROR + max(
            result.score
            for (other_size, other_type), result in self.results.items()
            if other_type in nested_types and get_index(other_size) <= get_index(size) + 1
        )
        return self._compute_penalty(candidate) - 2 * max_score < self.results[best].rank.criterion

    def run_second_search(self, candidate: Candidate) -> None:
        """Search in full, but prune the starts that could not make `candidate` the best."""
        preliminary = self.results[candidate]
        config = MultistartConfig(
            self._get_num_starts(candidate[0]), min_score=self._compute_min_score(candidate)
        )
        search, state = self._prepare(candidate, config)
        short_config = config
        if config.min_score != -np.inf:
            is_best = candidate == find_best_candidate(self.results)
            short_config = replace(
                config,
                max_steps=SHORT_ROUND_STEPS,
                num_refined_starts=MAX_REFINED_STARTS
                if is_best
                else NUM_FULL_SEARCH_REFINED_STARTS,
            )
        state = run_rounds(replace(search, config=short_config), state, use_moves=True)
        preliminary_best, best = jax.device_get((preliminary.state.best, state.best))
        if is_better(preliminary_best, best, MIN_GAIN):
            state = preliminary.state
        if not state.best.has_converged:
            state = refine_best(search, state)
        self._store_result(candidate, search, state, is_preliminary=False)

    def _compute_penalty(self, candidate: Candidate) -> float:
        size, covariance = candidate
        num_parameters = GaussianFamily(covariance).count_parameters(size, self.dataset.dim)
        return int(num_parameters) * self.log_num_rows

    def _compute_min_score(self, candidate: Candidate) -> float:
        """Return the score below which a fit neither improves `candidate` nor makes it the best."""
        result, best_rank = self.results[candidate], min(r.rank for r in self.results.values())
        required_score = (self._compute_penalty(candidate) - best_rank.criterion) / 2
        return -PRELIMINARY_ERROR + max(
            -np.inf if best_rank.is_degenerate else required_score,
            -np.inf if result.rank.is_degenerate else result.score,
        )

    def _is_subsampled(self, size: int) -> bool:
        return self.dataset.num_rows > get_subsample_size(self.padded_sizes[size], self.dataset.dim)

    def _get_num_starts(self, size: int) -> int:
        """As in `fit`, except that on a subsample all sizes in a bucket take the same number."""
        size = self.padded_sizes[size] if self._is_subsampled(size) else max(size, 2)
        return get_default_num_starts(self.dataset, size)

    def _prepare(
        self, candidate: Candidate, config: MultistartConfig
    ) -> tuple[MultistartProblem, SearchState]:
        """Return the search for `candidate` and its random starts, which its types share."""
        (size, covariance), dataset = candidate, self.dataset
        padded_size = self.padded_sizes[size]
        shape = SearchShape(
            GaussianFamily("full" if self.shares_program else covariance),
            padded_size,
            max(self._get_num_starts(n) for n, p in self.padded_sizes.items() if p == padded_size),
        )
        structure_index = COVARIANCE_TYPES.index(covariance) if self.shares_program else None
        constraints = ModelConstraints(num_active=size, structure_index=structure_index)
        if shape not in self.initial_states:
            precompile_search(self.key, dataset, constraints, config, shape, self.executor)
        states = self.initial_states.setdefault(shape, {})
        if size not in states:
            states[size] = draw_initial_state(
                self.key, dataset, constraints, shape=shape, executor=self.executor
            )
        state, subsample = states[size]
        return MultistartProblem(dataset, subsample, constraints, config, self.executor), state

    def _store_result(
        self,
        candidate: Candidate,
        search: MultistartProblem,
        state: SearchState,
        is_preliminary: bool,
    ) -> None:
        fit = build_best_fit(state, self.dataset, search.constraints)
        entropy = float(_compute_entropy(fit.model, self.dataset)) if self.use_entropy else 0.0
        fit, best = jax.device_get((fit, state.best))
        is_finite = np.isfinite(best.score) and np.isfinite(fit.log_likelihood)
        score = float(fit.log_likelihood - (best.objective - best.score)) if is_finite else -np.inf
        # Below `min_score`, better starts may have been pruned.
        is_optimum = not is_preliminary and score >= cast(float, search.config.min_score)
        model = _compact_covariances(fit.model, candidate[1])
        self.results[candidate] = CandidateResult(
            padded_fit=replace(fit, model=model, converged=fit.converged & is_optimum),
            num_components=candidate[0],
            state=state,
            score=score,
            entropy=entropy,
            rank=Rank(
                is_degenerate=not (is_finite and best.num_spurious == 0),
                criterion=self._compute_penalty(candidate) - 2 * (score - entropy),
            ),
            is_preliminary=is_preliminary,
        )


@jax.jit
def _compute_entropy(model: GaussianMixture, dataset: Dataset) -> Array:
    def sum_block(_: Array, block: tuple, weights: Array) -> Array:
        rows, _, observed_mask = block
        log_joint = get_family(model).compute_log_joint(
            model, rows, observed_mask, dataset.max_missing_per_row
        )
        return -(weights * jax.nn.log_softmax(log_joint, 0).max(0)).sum()

    block_size = get_kernel_cost(model, dataset, is_batched=False).block_size
    return dataset.reduce_blocks(sum_block, block_size=block_size).rounded()


def _compact_covariances(model: GaussianMixture, covariance: str) -> GaussianMixture:
    """Store a host model, whose values already have the type `covariance`, in that type's shape."""
    factors = np.asarray(model.cholesky_factors)
    if is_dense(model.covariance) and not is_dense(covariance):
        factors = np.diagonal(factors, 0, 1, 2)[..., None]
    shape = get_structure(covariance).get_factor_shape(model.num_components, model.dim)
    return replace(model, cholesky_factors=factors[: shape[0], : shape[1]], covariance=covariance)
