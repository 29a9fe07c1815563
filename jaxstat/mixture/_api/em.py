"""`fit`, `em` and `statistics`: input validation for the algorithms in `_em`."""

from collections.abc import Collection, Mapping
from typing import Literal, cast

import jax
from jax import Array
from jax.sharding import Mesh

from jaxstat._core.data.partitioned import restore_keyboard_interrupt
from jaxstat._core.execution import make_executor
from jaxstat._core.pytree import replace
from jaxstat._core.tracing import is_concrete, is_eager
from jaxstat._core.types import ArrayLike, DataLike, HostOrDeviceArray
from jaxstat._core.validation.arguments import (
    check_option,
    check_type,
    require_key,
    validate_integer,
)
from jaxstat._core.validation.arrays import validate_scalar
from jaxstat._core.validation.input_schema import (
    attach_schema,
    copy_schema,
    match_input,
    update_schema,
)
from jaxstat.mixture._api.prior import Prior, validate_prior
from jaxstat.mixture._data.column_statistics import build_dataset
from jaxstat.mixture._data.dataset import Dataset
from jaxstat.mixture._data.validation import validate_input
from jaxstat.mixture._em.iteration import EMProblem
from jaxstat.mixture._em.multistart import run_multistart
from jaxstat.mixture._em.result import Fit, warn_about_fit
from jaxstat.mixture._em.rounds import DEFAULT_MAX_STEPS
from jaxstat.mixture._em.single_start import GradientMode, run_single_start
from jaxstat.mixture._em.squarem import STEPS_PER_CYCLE
from jaxstat.mixture._gaussian.conversion import validate_model
from jaxstat.mixture._gaussian.covariance_structures import CovarianceType, check_covariance
from jaxstat.mixture._gaussian.distribution import GaussianMixture
from jaxstat.mixture._gaussian.family import GaussianFamily
from jaxstat.mixture._gaussian.fixed_parameters import validate_fixed
from jaxstat.mixture._gaussian.statistics import Statistics
from jaxstat.mixture._model.constraints import ModelConstraints
from jaxstat.mixture._model.expectation import compute_expected_statistics
from jaxstat.mixture._model.speculation import specialize_dataset
from jaxstat.mixture._protocol import get_family

# Up to this `max_steps`, the iterations are stored for a gradient in case EM does not converge.
MAX_UNROLLED_STEPS = 100


@require_key
@restore_keyboard_interrupt
def fit(
    key: Array,
    x: DataLike,
    num_components: int,
    *,
    covariance: CovarianceType = "full",
    prior: Prior | None = None,
    sample_weight: ArrayLike | None = None,
    labels: DataLike | None = None,
    fixed: Mapping[str, ArrayLike] | None = None,
    missing: bool | None = None,
    num_starts: int | None = None,
    max_steps: int = DEFAULT_MAX_STEPS,
    tolerance: ArrayLike | None = None,
    mesh: Mesh | None = None,
    memory_budget: float | None = None,
) -> Fit[GaussianMixture]:
    """Fit a Gaussian mixture by accelerated EM from many starts.

    If the best fit has overlapping or spurious components, merge, split and birth moves then try to
    improve it. Gradients are implicit, as in `em`.

    Args:
        key: the random key for the starts.
        x: the data, `(N, D)`, or `(N,)` for one column.
        num_components: the number of components, K.
        covariance: the covariance type: "full", "tied", "diag" or "spherical".
        prior: a `Prior`, to maximize the posterior density instead of the likelihood.
        sample_weight: a nonnegative weight per row.
        labels: each row's component, or -1 if unknown. A labeled component keeps its index.
        fixed: a dict with the values of the "weights", "means" or "covariances" not to estimate.
        missing: whether NaN marks missing values. By default it does, except under `jit`.
        num_starts: by default 64, decreasing to 16 for large models. Fewer than 16 disable moves.
        max_steps: the limit on the EM steps of each start, which are taken three at a time.
        tolerance: as in `em`.
        mesh: devices that divide the starts, and along an axis named "row" the rows.
        memory_budget: the bytes of workspace for one batch of starts. A larger memory-mapped `x` is
            streamed.

    Returns:
        The best optimum among those with the fewest spurious components. Its components are sorted
        by the mean of the first column.

    Raises:
        ValueError: if an argument is invalid, or `x` has fewer than K distinct rows.
    """
    num_components = validate_integer("num_components", num_components)
    x = match_input(x, prior)
    executor = make_executor(key, x, mesh=mesh, memory_budget=memory_budget, shard="both")
    can_stream = is_eager(key, x, prior, sample_weight, labels, fixed, tolerance)
    validated_input = validate_input(
        x, sample_weight, missing, labels, num_components, executor, allow_streaming=can_stream
    )
    validated_input.check_observed_columns()
    check_covariance(covariance)
    max_steps = validate_integer("max_steps", max_steps, STEPS_PER_CYCLE)
    tolerance, dim = _validate_tolerance(tolerance), validated_input.rows.shape[1]
    constraints = ModelConstraints(
        prior=None if prior is None else validate_prior(prior, covariance, num_components, dim),
        fixed=validate_fixed(fixed, None, covariance, num_components, dim),
    )
    validated_input.check_distinct_rows(num_components)
    result = run_multistart(
        key,
        build_dataset(validated_input),
        GaussianFamily(covariance),
        num_components,
        constraints,
        executor,
        num_starts=None if num_starts is None else validate_integer("num_starts", num_starts),
        max_steps=max_steps,
        tolerance=tolerance,
        use_moves=True,
    )
    warn_about_fit(result)
    return replace(result, model=attach_schema(result.model, x))


@restore_keyboard_interrupt
def em(
    x: DataLike,
    start: GaussianMixture,
    *,
    covariance: CovarianceType | None = None,
    prior: Prior | None = None,
    sample_weight: ArrayLike | None = None,
    labels: DataLike | None = None,
    fixed: str | Collection[str] | Mapping[str, ArrayLike] | None = None,
    missing: bool | None = None,
    max_steps: int = 10_000,
    tolerance: ArrayLike | None = None,
    gradient: Literal["implicit", "unrolled"] | None = None,
    mesh: Mesh | None = None,
    memory_budget: float | None = None,
) -> Fit[GaussianMixture]:
    """Run plain EM from `start` to a local maximum.

    Args:
        x: the data, `(N, D)`, or `(N,)` for one column.
        start: the initial model.
        covariance: "full", "tied", "diag" or "spherical". The default is the type of `start`, which
            is "full" for a mixture built from arrays. Otherwise `start` is first converted.
        prior: a `Prior`, to maximize the posterior density instead of the likelihood.
        sample_weight: a nonnegative weight per row.
        labels: each row's component, or -1 if unknown.
        fixed: which of "weights", "means" and "covariances" keep their values in `start`; or a dict
            of their values.
        missing: whether NaN marks missing values. By default it does, except under `jit`.
        max_steps: the limit on the EM steps.
        tolerance: the estimated gap to the maximum of the total objective, in nats, at which EM
            stops. The default is 1e-9 per row, at most 0.001. Zero takes exactly `max_steps` steps.
        gradient: "implicit" differentiates the optimum, and is NaN without convergence. "unrolled"
            differentiates the steps. The default is "unrolled" if `tolerance` is zero or EM stops
            at a `max_steps` of at most 100, and otherwise "implicit".
        mesh: devices that divide the rows.
        memory_budget: in bytes. A larger memory-mapped `x` is streamed.

    Returns:
        The fit, with the components in the order of `start`.

    Raises:
        ValueError: if an argument is invalid, or its shape does not match `start`.
    """
    check_type("start", start, GaussianMixture)
    x, num_components = match_input(x, start, prior), start.num_components
    executor = make_executor(x, mesh=mesh, memory_budget=memory_budget, shard="rows")
    can_stream = is_eager(x, start, prior, sample_weight, labels, fixed, tolerance)
    validated_input = validate_input(
        x, sample_weight, missing, labels, num_components, executor, allow_streaming=can_stream
    )
    validated_input.check_observed_columns()
    model = validate_model("start", start, covariance, validated_input.rows.shape[1])
    constraints = ModelConstraints(
        fixed=validate_fixed(fixed, model, model.covariance, num_components, model.dim)
    )
    max_steps, tolerance = validate_integer("max_steps", max_steps), _validate_tolerance(tolerance)
    if prior is None:
        validated_input.check_distinct_rows(num_components)
    else:
        broadcast_prior = validate_prior(prior, model.covariance, num_components, model.dim)
        constraints = replace(constraints, prior=broadcast_prior)
    has_fixed_num_steps = tolerance is not None and is_concrete(tolerance) and float(tolerance) == 0
    gradient_mode = _validate_gradient(gradient, max_steps, has_fixed_num_steps)
    problem = EMProblem(
        specialize_dataset(build_dataset(validated_input), get_family(model), is_sampling=False),
        constraints,
        None if has_fixed_num_steps else tolerance,
        max_steps,
        has_fixed_num_steps=has_fixed_num_steps,
    )
    result = run_single_start(model, problem, gradient_mode, executor)
    warn_about_fit(result, expect_convergence=not has_fixed_num_steps or gradient == "implicit")
    return replace(result, model=update_schema(result.model, start, x))


def statistics(
    model: GaussianMixture,
    x: DataLike,
    *,
    covariance: CovarianceType | None = None,
    sample_weight: ArrayLike | None = None,
    labels: DataLike | None = None,
    missing: bool | None = None,
) -> Statistics:
    """Run the E-step of EM, as a building block for custom loops.

    Args:
        model: the mixture that determines the responsibilities.
        x: the data, `(N, D)`, or `(N,)` for one column.
        covariance: the covariance type of the statistics; by default that of `model`.
        sample_weight: a nonnegative weight per row.
        labels: each row's component, or -1 if unknown.
        missing: whether NaN marks missing values. By default it does, except under `jit`.

    Returns:
        The expected sufficient statistics of each component.

    Raises:
        ValueError: if an argument is invalid, or its shape does not match `model`.
    """
    check_type("model", model, GaussianMixture)
    x = match_input(x, model)
    dataset = build_dataset(validate_input(x, sample_weight, missing, labels, model.num_components))
    result = _compute_statistics(validate_model("model", model, covariance, dataset.dim), dataset)
    return copy_schema(result, model)


@jax.jit
def _compute_statistics(model: GaussianMixture, dataset: Dataset) -> Statistics:
    return cast(Statistics, compute_expected_statistics(model, dataset)[0])


def _validate_tolerance(tolerance: ArrayLike | None) -> HostOrDeviceArray | None:
    if tolerance is None:
        return None
    return validate_scalar("tolerance", tolerance, lambda value: value >= 0, "at least 0")


def _validate_gradient(
    gradient: Literal["implicit", "unrolled"] | None, max_steps: int, has_fixed_num_steps: bool
) -> GradientMode:
    if gradient is not None:
        check_option("gradient", gradient, ("implicit", "unrolled"))
        return gradient
    if has_fixed_num_steps:
        return "unrolled"
    return "implicit_if_converged" if max_steps <= MAX_UNROLLED_STEPS else "implicit"
