"""Bagging: the average of one learner's fits to many resamples (Breiman, 1996)."""

from typing import Self, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh
from jaxtyping import PyTree

from jaxstat._core.execution import make_executor, map_items
from jaxstat._core.numerics.double_word import DoubleWord
from jaxstat._core.numerics.variates import to_threefry_key
from jaxstat._core.pytree import pytree, replace, static
from jaxstat._core.tracing import get_float_dtype
from jaxstat._core.types import ArrayLike, DataLike, HostOrDeviceArray
from jaxstat._core.validation.arguments import check_type, require_key, validate_integer
from jaxstat._core.validation.input_schema import set_schema
from jaxstat.ensemble._bag_members import BagMembers, MemberFit
from jaxstat.ensemble._bag_result import Bag
from jaxstat.ensemble._jackknife import select_probe_rows
from jaxstat.ensemble._retry import fit_with_capacity_retry
from jaxstat.learners._learner import Learner
from jaxstat.learners._target_encoding import CenteredTargets, TargetEncoding, center_targets
from jaxstat.learners._training import LearningProblem, validate_problem
from jaxstat.learners._user_learner import LearnerLike, validate_learner
from jaxstat.learners._wrapper import LearnerWrapper
from jaxstat.resample import Bootstrap, Scheme

type _BaggedFeatures = tuple[PyTree, DoubleWord]
"""The features of the base learner, and the rows."""


@require_key
def bag(
    key: Array,
    learner: LearnerLike,
    x: DataLike,
    y: DataLike,
    *,
    num_resamples: int = 100,
    scheme: Scheme | None = None,
    sample_weight: ArrayLike | None = None,
    mesh: Mesh | None = None,
    memory_budget: float | None = None,
) -> Bag:
    """Fit a learner to many resamples of the rows.

    Args:
        key: a random key.
        learner: from `jaxstat.learners`, or any object with the methods `prepare` and `fit`.
        x: the rows, `(N, D)` or `(N,)`.
        y: the responses or labels.
        num_resamples: the number of members.
        scheme: from `jaxstat.resample`; by default `Bootstrap()`.
        sample_weight: a row is drawn as one unit, and then has this weight per draw.
        mesh: the devices that divide the members.
        memory_budget: the bytes of workspace for a batch of members, also in predictions.

    Returns:
        The members, which predict by their mean.

    Raises:
        ValueError: if the data does not suit `learner` or `scheme`, or exceeds the memory.
    """
    bagged = Bagged(
        learner, num_resamples=num_resamples, scheme=scheme, memory_budget=memory_budget
    )
    problem = validate_problem(bagged, x, y, sample_weight)
    executor = make_executor(problem.rows, mesh=mesh, memory_budget=memory_budget)

    def fit_members(key: Array, problem: LearningProblem) -> Bag:
        bagged, rows = cast(Bagged, problem.learner), problem.rows
        task, targets = _prepare_task(key, bagged, rows, problem.targets, problem.weights)
        fits = map_items(
            task, bagged.num_resamples, executor, distribute=True, description="members"
        )
        return _build_bag(bagged, task.members, fits, targets, problem.encoding, len(rows.high))

    return set_schema(fit_with_capacity_retry(key, fit_members, problem), *problem.schema)


@pytree
class MemberFitTask:
    """A function from a member's index to its fit."""

    resample_key: Array
    fit_key: Array
    learner: Learner
    shared_data: PyTree
    """What the learner has prepared for all resamples."""
    members: BagMembers
    """Without any fits yet."""

    @jax.jit  # It is traced once, for both the memory estimate and the loop.
    @jax.default_matmul_precision("highest")
    def __call__(self, member: Array) -> MemberFit:
        members, scheme = self.members, self.members.scheme
        resample_key = jax.random.fold_in(self.resample_key, member)
        counts = scheme._sample_counts(resample_key, members.num_rows, members.copies)
        fit_key = jax.random.fold_in(self.fit_key, member)
        model = self.learner._fit_resample(fit_key, self.shared_data, members.scale_counts(counts))
        stored_counts = counts.astype(np.uint8) if scheme._has_small_counts else counts
        return MemberFit(model, stored_counts, model.has_converged())


@pytree
class Bagged(LearnerWrapper):
    """A bag as a learner. It draws only rows of positive weight.

    Args:
        learner, num_resamples, scheme, memory_budget: as for `bag`.
    """

    learner: Learner
    scheme: Scheme
    num_resamples: int = static()
    memory_budget: float | None = static()
    _predictor_class = Bag

    def __init__(
        self,
        learner: LearnerLike,
        *,
        num_resamples: int = 100,
        scheme: Scheme | None = None,
        memory_budget: float | None = None,
    ) -> None:
        scheme = Bootstrap() if scheme is None else scheme
        check_type("scheme", scheme, Scheme)
        vars(self).update(
            learner=validate_learner(learner),
            scheme=scheme,
            num_resamples=validate_integer("num_resamples", num_resamples),
            memory_budget=memory_budget,
        )

    def __repr__(self) -> str:
        return f"Bagged({self.learner}, num_resamples={self.num_resamples}, scheme={self.scheme})"

    def _check_rows(self, num_rows: int, weights: HostOrDeviceArray | None) -> None:
        self.scheme._validate_num_rows(num_rows)
        super()._check_rows(num_rows, weights)

    def _adapt_to_data(self, rows: HostOrDeviceArray, weights: HostOrDeviceArray | None) -> Self:
        executor = make_executor(rows, memory_budget=self.memory_budget)
        learner = self.learner._adapt_to_data(rows, weights)
        return replace(self, learner=learner, memory_budget=executor.memory_budget)

    def _prepare(self, rows: DoubleWord, weights: Array | None) -> _BaggedFeatures:
        return self.learner._prepare(rows, weights), rows

    def _increase_capacity(
        self, features: _BaggedFeatures, y: Array, weights: Array | None
    ) -> Self | None:
        base_features, _ = features
        return super()._increase_capacity(base_features, y, weights)

    def _fit(
        self, key: Array, features: _BaggedFeatures, y: Array, weights: Array | None
    ) -> BagMembers:
        task = self._make_task(key, features, y, weights)
        fits = map_items(task, self.num_resamples, task.members.executor, description="members")
        return task.members.store_fits(fits)

    def _make_task(
        self, key: Array, features: _BaggedFeatures, y: Array, weights: Array | None
    ) -> MemberFitTask:
        base_features, rows = features
        shared_data = self.learner._prepare_resampling(base_features, y, weights)
        resample_key, fit_key = jax.random.split(to_threefry_key(key))
        members = BagMembers(
            models=None,
            shared_values={},
            counts=None,
            # A row is one unit whatever its weight, so rows of large weight are out of bag too.
            copies=None if weights is None else (weights > 0).astype(np.int32),
            scheme=self.scheme,
            weights=weights,
            probe_rows=select_probe_rows(rows, weights),
            converged=jnp.asarray(True),
            num_members=self.num_resamples,
            num_rows=y.shape[1],
            executor=make_executor(memory_budget=self.memory_budget),
        )
        return MemberFitTask(resample_key, fit_key, self.learner, shared_data, members)


@jax.jit
@jax.default_matmul_precision("highest")
def _prepare_task(
    key: Array, bagged: Bagged, rows: DoubleWord, targets: DoubleWord, weights: Array | None
) -> tuple[MemberFitTask, CenteredTargets]:
    weights = None if weights is None else weights.astype(get_float_dtype())
    centered = center_targets(targets, weights, bagged._is_shift_equivariant)
    return bagged._make_task(
        key, bagged._prepare(rows, weights), centered.values, weights
    ), centered


@jax.jit(static_argnames=("encoding", "num_columns"))
def _build_bag(
    bagged: Bagged,
    members: BagMembers,
    fits: MemberFit,
    targets: CenteredTargets,
    encoding: TargetEncoding,
    num_columns: int,
) -> Bag:
    model = members.store_fits(fits)
    return cast(Bag, bagged._build_predictor(model, targets, model.weights, encoding, num_columns))
