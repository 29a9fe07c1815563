"""Stacking: a sum of learners, weighted to fit their held-out predictions (Breiman, 1996)."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from jaxstat._core.execution import make_executor
from jaxstat._core.numerics.double_word import DoubleWord
from jaxstat._core.tracing import get_float_dtype, is_concrete
from jaxstat._core.types import ArrayLike, DataLike
from jaxstat._core.validation.arguments import check_option, require_key
from jaxstat._core.validation.input_schema import set_schema
from jaxstat.ensemble._cross_validation import run_cross_validation, validate_folds
from jaxstat.ensemble._held_out import CrossValidation, compute_weighted_mean
from jaxstat.ensemble._retry import fit_with_capacity_retry
from jaxstat.ensemble._stack_result import Stack, WeightedEnsemble
from jaxstat.ensemble._stacking_weights import Constraint, fit_stacking_weights
from jaxstat.learners._input import combine_flags
from jaxstat.learners._learner import Learner
from jaxstat.learners._losses import compute_losses
from jaxstat.learners._predictor import Predictor
from jaxstat.learners._training import LearningProblem, train_predictor, validate_problem
from jaxstat.learners._user_learner import LearnerLike, validate_learner
from jaxstat.resample import Folds, KFold, LeaveOneOut

# The numbers of rows up to which the default folds are leave-one-out, and 10 rather than 5 folds.
MAX_LEAVE_ONE_OUT_ROWS, MAX_TEN_FOLD_ROWS = 50, 10_000


@require_key
def stack(
    key: Array,
    learners: Sequence[LearnerLike] | Mapping[str, LearnerLike],
    x: DataLike,
    y: DataLike,
    *,
    folds: Folds | int | None = None,
    constraint: Constraint = "simplex",
    sample_weight: ArrayLike | None = None,
    mesh: Mesh | None = None,
    memory_budget: float | None = None,
) -> Stack:
    """Fit several learners, and combine them with the weights of least held-out squared error.

    Args:
        key, x, y, sample_weight, mesh, memory_budget: as for `cross_validate`.
        learners: a list, or a dict by name, of regressors or of classifiers.
        folds: from `jaxstat.resample`, or a number of folds. The default is `LeaveOneOut()` if
            every learner has a closed form for it or there are at most 50 rows; otherwise it is 10
            folds, or 5 above 10,000 rows.
        constraint: "simplex" (nonnegative weights that sum to 1), "nonnegative" or "none".

    Returns:
        The learners fitted to all rows, with their weights and held-out errors.

    Raises:
        ValueError: if regressors and classifiers are mixed, or a held-out prediction is not finite.
    """
    check_option("constraint", constraint, get_args(Constraint))
    names, validated_learners = _validate_learners(learners)
    problems = [validate_problem(learner, x, y, sample_weight) for learner in validated_learners]
    rows, targets, weights = problems[0].rows, problems[0].targets, problems[0].weights
    num_columns, num_rows = rows.high.shape
    folds = _choose_folds(problems) if folds is None else validate_folds(folds)
    executor = make_executor(key, rows, mesh=mesh, memory_budget=memory_budget)

    members, validations = [], []
    for problem, (fold_key, fit_key) in zip(problems, _split_keys(key, len(problems)), strict=True):
        validation, member = run_cross_validation(fold_key, problem, folds, executor)
        if member is None:
            member = fit_with_capacity_retry(fit_key, _train_member, problem)
        members.append(set_schema(member, *problem.schema))
        validations.append(validation)

    held_out = _collect_outputs(validations, weights, folds._assign_rows(num_rows).test_folds)
    _check_held_out_outputs(held_out, names)
    predictions, responses = _move_rows_first(held_out.outputs, targets)
    solution = fit_stacking_weights(predictions, responses, held_out.test_weights, constraint)
    model = WeightedEnsemble(tuple(members), solution.weights, solution.slack)
    scores = _compute_scores(model, held_out, rows, targets, validations)
    allows_nan = np.all([np.broadcast_to(member.allows_nan, num_columns) for member in members], 0)
    result = Stack(
        model=model,
        origin=members[0].origin,
        target_scale=members[0].target_scale,
        converged=scores.converged,
        encoding=members[0].encoding,
        num_columns=num_columns,
        allows_nan=combine_flags(allows_nan),
        error=scores.error,
        member_errors=scores.member_errors,
        brier_scores=scores.brier_scores,
        held_out_outputs=held_out.outputs,
        weight_scale=solution.weight_scale,
        folds=folds,
        member_names=names,
    )
    requires_float64 = any(member.requires_float64 for member in members)
    return set_schema(result, problems[0].schema.names, requires_float64)


def _validate_learners(
    learners: Sequence[LearnerLike] | Mapping[str, LearnerLike],
) -> tuple[tuple[str, ...], list[Learner]]:
    """Return the names and the learners."""
    if not isinstance(learners, Mapping | list | tuple) or not learners:
        raise ValueError("learners must be a nonempty list or dict of learners.")
    if isinstance(learners, Mapping):
        names, values = tuple(map(str, learners)), list(learners.values())
    else:
        names = tuple(f"{i} {type(learner).__name__}" for i, learner in enumerate(learners))
        values = list(learners)
    validated = [validate_learner(learner) for learner in values]
    if len({learner.classifies for learner in validated}) > 1:
        raise ValueError("learners must be all regressors or all classifiers.")
    return names, validated


def _choose_folds(problems: list[LearningProblem]) -> Folds:
    num_columns, num_rows = problems[0].rows.high.shape
    if num_rows <= MAX_LEAVE_ONE_OUT_ROWS or all(
        problem.learner._supports_closed_form_loo(num_rows, num_columns) for problem in problems
    ):
        return LeaveOneOut()
    return KFold(10 if num_rows <= MAX_TEN_FOLD_ROWS else 5)


@jax.jit(static_argnames="num_members")
def _split_keys(key: Array, num_members: int) -> list[tuple[Array, ...]]:
    return [tuple(jax.random.split(jax.random.fold_in(key, i))) for i in range(num_members)]


def _train_member(key: Array, problem: LearningProblem) -> Predictor:
    learner, rows, targets, weights, encoding, _ = problem
    return train_predictor(key, learner, rows, targets, weights, encoding)


class _HeldOutOutputs(NamedTuple):
    outputs: DoubleWord
    """`(M, K, N)`."""
    test_weights: Array
    """`(N,)`: zero for the rows in no test set."""
    is_failed: Array
    """`(M, N)`: whether a test row's prediction is not finite."""


@jax.jit
def _collect_outputs(
    validations: list[CrossValidation], weights: Array | None, test_folds: Array
) -> _HeldOutOutputs:
    member_outputs = [
        outputs if isinstance(outputs, DoubleWord) else DoubleWord(outputs.T, None)
        for outputs in (validation.outputs for validation in validations)
    ]
    outputs = jax.tree.map(lambda *leaves: jnp.stack(leaves), *member_outputs)
    test_weights = jnp.where(test_folds >= 0, 1 if weights is None else weights, 0)
    test_weights = test_weights.astype(get_float_dtype())
    is_failed = ~jnp.isfinite(outputs.high).all(1) & (test_weights > 0)[None]
    return _HeldOutOutputs(outputs, test_weights, is_failed)


def _check_held_out_outputs(held_out: _HeldOutOutputs, names: tuple[str, ...]) -> None:
    if is_concrete(held_out.test_weights) and not np.asarray(held_out.test_weights).any():
        raise ValueError("folds tests no row of positive sample_weight.")
    if is_concrete(held_out.is_failed) and (is_failed := np.asarray(held_out.is_failed)).any():
        member, row = np.argwhere(is_failed)[0]
        raise ValueError(
            f"The learner {names[member]!r} gives no finite prediction for "
            f"{is_failed[member].sum()} held-out rows, such as row {row}: fix or remove it."
        )


@jax.jit
def _move_rows_first(outputs: DoubleWord, targets: DoubleWord) -> tuple[DoubleWord, DoubleWord]:
    return jax.tree.map(lambda leaf: jnp.moveaxis(leaf, -1, 0), (outputs, targets))


class _Scores(NamedTuple):
    error: Array
    member_errors: Array
    brier_scores: Array | None
    converged: Array


@jax.jit
def _compute_scores(
    model: WeightedEnsemble,
    held_out: _HeldOutOutputs,
    rows: DoubleWord,
    targets: DoubleWord,
    validations: list[CrossValidation],
) -> _Scores:
    origin, is_classifier = model.members[0].origin, model.members[0]._is_classifier
    weights = held_out.test_weights[None]
    outputs = jnp.where(weights[None] > 0, held_out.outputs - origin[None, :, None], 0)
    y = jnp.where(weights > 0, targets - origin[:, None], 0)
    all_outputs = jnp.concatenate([model.combine_outputs(outputs)[None], outputs])
    losses = jax.vmap(lambda values: compute_losses(values, y, rows, is_classifier))(all_outputs)
    errors, brier_scores = compute_weighted_mean(losses, weights), None
    if is_classifier:  # The weights minimize the error before clipping and normalization.
        residuals = jnp.concatenate([outputs, model.sum_weighted(outputs)[None]]) - y[None]
        brier_scores = compute_weighted_mean((residuals**2).mean(1), weights)
    flags = [member.converged.all() for member in model.members]
    flags += [validation.converged.all() for validation in validations]
    converged = jnp.stack(flags).all() & jnp.isfinite(all_outputs).all()
    return _Scores(errors[0], errors[1:], brier_scores, converged)
