"""Cross-validation, by one fit per fold or by a learner's closed form for leave-one-out."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh
from jax.tree_util import Partial
from jaxtyping import PyTree

from jaxstat._core.execution import Executor, make_executor, map_items
from jaxstat._core.numerics.double_word import DoubleWord
from jaxstat._core.pytree import pytree, static, tree_index
from jaxstat._core.tracing import get_float_dtype, is_concrete
from jaxstat._core.types import ArrayLike, DataLike, HostOrDeviceArray
from jaxstat._core.validation.arguments import check_type, require_key
from jaxstat.ensemble._held_out import CrossValidation, compute_weighted_mean
from jaxstat.ensemble._retry import fit_with_capacity_retry
from jaxstat.learners._learner import Learner
from jaxstat.learners._losses import compute_losses
from jaxstat.learners._predictor import Predictor
from jaxstat.learners._target_encoding import TargetEncoding, center_targets
from jaxstat.learners._training import LearningProblem, train_predictor, validate_problem
from jaxstat.learners._user_learner import LearnerLike
from jaxstat.resample import Folds, KFold, LeaveOneOut

# The closed form loses precision on a row whose leverage, or fraction of the residual sum of
# squares, exceeds this.
MAX_INFLUENCE = 0.9


@require_key
def cross_validate(
    key: Array,
    learner: LearnerLike,
    x: DataLike,
    y: DataLike,
    *,
    folds: Folds | int | None = None,
    sample_weight: ArrayLike | None = None,
    mesh: Mesh | None = None,
    memory_budget: float | None = None,
) -> CrossValidation:
    """Predict each fold's test rows by a fit, preparation included, to its training rows only.

    Args:
        key, learner, x, y: as for `bag`.
        folds: from `jaxstat.resample`, or a number of folds; by default `KFold(5)`.
        sample_weight: the weight of each row, in the fits and in the errors.
        mesh: the devices that divide the folds.
        memory_budget: the bytes of workspace for one batch of folds.

    Returns:
        The held-out predictions, their error, and the error of each fold.

    Raises:
        ValueError: if `folds` does not match the data, or a fold has no training row.
    """
    problem = validate_problem(learner, x, y, sample_weight)
    folds = validate_folds(5 if folds is None else folds)
    executor = make_executor(key, problem.rows, mesh=mesh, memory_budget=memory_budget)
    return run_cross_validation(key, problem, folds, executor).result


def validate_folds(folds: Folds | int) -> Folds:
    """Return `folds`, or `KFold(folds)` for a number."""
    validated = KFold(folds) if np.isscalar(folds) else folds  # type: ignore[arg-type]
    check_type("folds", validated, Folds)
    return validated  # type: ignore[return-value]


class CrossValidationOutput(NamedTuple):
    result: CrossValidation
    full_fit: Predictor | None
    """The fit to all rows, if the closed form computed it."""

    @property
    def converged(self) -> Array:
        return self.result.converged


def run_cross_validation(
    key: Array, problem: LearningProblem, folds: Folds, executor: Executor
) -> CrossValidationOutput:
    """`cross_validate` on validated input."""
    fit_folds = functools.partial(_fit_folds, folds=folds, executor=executor)
    return fit_with_capacity_retry(key, fit_folds, problem)


def _fit_folds(
    key: Array, problem: LearningProblem, folds: Folds, executor: Executor
) -> CrossValidationOutput:
    num_columns, num_rows = problem.rows.high.shape
    num_folds, test_folds = folds._assign_rows(num_rows)
    max_test_rows = np.bincount(test_folds + 1)[1:].max() if is_concrete(test_folds) else num_rows
    task = FoldTask(
        learner=problem.learner,
        rows=problem.rows,
        targets=problem.targets,
        sample_weight=problem.weights,
        folds=folds,
        test_folds=test_folds,
        encoding=problem.encoding,
        max_test_rows=int(max_test_rows),
        executor=executor.local,
    )
    has_closed_form = problem.learner._supports_closed_form_loo(num_rows, num_columns)
    if isinstance(folds, LeaveOneOut) and has_closed_form:
        full_fit, results, refit_indices = _leave_one_out(task)
        if not is_concrete(refit_indices) or np.asarray(refit_indices)[0] < num_rows:
            results = _refit_rows(key, task, results, refit_indices)
    else:
        full_fit, fit_fold = None, Partial(FoldTask.fit_fold, task, key)
        results = map_items(fit_fold, num_folds, executor, distribute=True, description="folds")
    output = CrossValidationOutput(_combine_folds(task, results), full_fit)
    if is_concrete(results.has_training_rows) and not np.all(np.asarray(results.has_training_rows)):
        fold = np.asarray(results.has_training_rows).argmin()
        raise ValueError(f"Fold {fold} has no training row of positive sample_weight.")
    return output


@pytree
class FoldResult:
    """One fold's predictions of its test rows."""

    test_indices: Array
    """Padded with the number of rows."""
    outputs: PyTree
    losses: Array
    target_scale: Array
    converged: Array
    has_training_rows: Array


@pytree
class FoldTask:
    """A learner, its data and their folds."""

    learner: Learner
    rows: DoubleWord
    targets: DoubleWord
    sample_weight: HostOrDeviceArray | None
    folds: Folds
    test_folds: HostOrDeviceArray
    encoding: TargetEncoding = static()
    max_test_rows: int = static()
    executor: Executor = static()

    @property
    def num_rows(self) -> int:
        return len(self.test_folds)

    def get_weights(self) -> Array:
        if self.sample_weight is None:
            return jnp.ones(self.num_rows, get_float_dtype())
        return jnp.asarray(self.sample_weight, get_float_dtype())

    def fit_fold(self, key: Array, fold: Array) -> FoldResult:
        is_training = self.folds._mark_training_rows(fold, self.test_folds)
        weights, fold_key = (
            jnp.where(is_training, self.get_weights(), 0),
            jax.random.fold_in(key, fold),
        )
        fit = train_predictor(
            fold_key, self.learner, self.rows, self.targets, weights, self.encoding
        )
        test_indices = jnp.flatnonzero(
            self.test_folds == fold, size=self.max_test_rows, fill_value=self.num_rows
        )
        test_rows = self.rows[:, jnp.minimum(test_indices, self.num_rows - 1)]
        outputs = fit.model.predict_in_batches(test_rows, self.executor)
        return self.score_outputs(fit, test_indices, outputs, weights.any())

    def score_outputs(
        self, fit: Predictor, test_indices: Array, outputs: Array, has_training_rows: Array
    ) -> FoldResult:
        indices = jnp.minimum(test_indices, self.num_rows - 1)
        rows, targets = self.rows[:, indices], self.targets[:, indices] - fit.origin[:, None]
        return FoldResult(
            test_indices=test_indices,
            losses=compute_losses(outputs, targets, rows, self.learner.classifies),
            outputs=fit._postprocess(outputs, rows),
            target_scale=fit.target_scale,
            converged=fit.converged,
            has_training_rows=has_training_rows,
        )


class _ClosedFormOutput(NamedTuple):
    full_fit: Predictor
    results: FoldResult
    refit_indices: Array
    """The rows on which the closed form is inaccurate, padded with the number of rows."""


@jax.jit
@jax.default_matmul_precision("highest")
def _leave_one_out(task: FoldTask) -> _ClosedFormOutput:
    learner, weights = task.learner, task.get_weights()
    targets = center_targets(task.targets, weights, learner._is_shift_equivariant)
    loo = learner._leave_one_out(learner._prepare(task.rows, weights), targets.values, weights)
    fit = learner._build_predictor(loo.model, targets, weights, task.encoding, len(task.rows.high))
    outputs = fit.model.predict_in_batches(task.rows, task.executor) + loo.prediction_shifts
    is_used = weights > 0
    results = jax.vmap(task.score_outputs, (None, 0, 0, 0))(
        fit, jnp.arange(task.num_rows)[:, None], outputs.T[..., None], is_used.sum() > is_used
    )
    residuals = (outputs - targets.values) / targets.scale[:, None]
    squares = jnp.where(is_used[None], weights[None] * residuals**2, 0)
    is_outlier = (squares > MAX_INFLUENCE * squares.sum(1, keepdims=True)).any(0)
    max_refits = min(int(loo.max_refits / MAX_INFLUENCE) + len(outputs), task.num_rows)
    is_influential = (loo.leverages > MAX_INFLUENCE) | is_outlier
    errors = lax.stop_gradient(jnp.where(is_influential, jnp.inf, loo.approximation_errors))
    largest_errors, indices = lax.top_k(errors.astype(np.float32), max_refits)
    return _ClosedFormOutput(fit, results, jnp.where(largest_errors > 1, indices, task.num_rows))


@jax.jit
def _refit_rows(key: Array, task: FoldTask, results: FoldResult, indices: Array) -> FoldResult:
    def refit_row(index: Array) -> FoldResult:
        return lax.cond(
            index < task.num_rows, lambda: task.fit_fold(key, index), lambda: tree_index(results, 0)
        )

    # The map is sequential so that the condition skips the padding.
    refits = lax.map(refit_row, indices)
    return jax.tree.map(lambda old, new: old.at[indices].set(new, mode="drop"), results, refits)


@jax.jit
def _combine_folds(task: FoldTask, results: FoldResult) -> CrossValidation:
    def scatter_rows(values: Array) -> Array:
        values = values if task.learner.classifies else values.mT
        outputs = jnp.full((task.num_rows, task.encoding.num_outputs), jnp.nan, values.dtype)
        outputs = outputs.at[results.test_indices].set(values, mode="drop")
        return outputs if task.learner.classifies else outputs.T

    test_weights = task.get_weights().at[results.test_indices].get(mode="fill", fill_value=0)
    return CrossValidation(
        error=compute_weighted_mean(results.losses.ravel(), test_weights.ravel()),
        outputs=jax.tree.map(scatter_rows, results.outputs),
        target_scale=results.target_scale.max(0),
        encoding=task.encoding,
        fold_errors=compute_weighted_mean(results.losses, test_weights),
        converged=results.converged,
    )
