"""The result of a bootstrap."""

import functools
import math
from typing import get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PyTree

from jaxstat._core.pytree import pytree
from jaxstat._core.table import (
    Table,
    TableMixin,
    choose_number_formats,
    flatten_by_name,
    list_element_names,
)
from jaxstat._core.tracing import is_concrete
from jaxstat._core.types import HostOrDeviceArray
from jaxstat._core.validation.arguments import check_option, warn_convergence
from jaxstat._core.validation.arrays import validate_level
from jaxstat.resample._estimators import (
    IntervalMethod,
    compute_bias,
    compute_confidence_limits,
    compute_std,
)


@pytree
class BootstrapResult(TableMixin):
    """A statistic and its sampling error. Each field has the structure of the statistic."""

    estimate: PyTree
    replicates: PyTree
    """With a leading axis for the resamples."""
    standard_error: PyTree
    bias: PyTree
    num_failed: PyTree
    """The number of replicates that are not finite. They are excluded from `standard_error` and
    `bias`, and those that are NaN are excluded from intervals."""
    acceleration: PyTree
    """The skewness correction of the BCa interval."""
    variance_ratio: HostOrDeviceArray
    """The variance of the estimate divided by that of the replicates: 1, except for subsamples."""

    @property
    def num_resamples(self) -> int:
        """The length of `replicates`."""
        return jax.tree.leaves(self.replicates)[0].shape[self.variance_ratio.ndim]

    def interval(
        self, level: float = 0.95, method: IntervalMethod = "bca"
    ) -> tuple[PyTree, PyTree]:
        """Compute a confidence interval. It warns if the replicates cannot support one.

        Args:
            level: the coverage probability.
            method: "percentile" takes quantiles of the replicates, "basic" reflects those about the
                estimate, and "bca" corrects their levels for bias and skewness.

        Returns:
            The lower and the upper limits, each with the structure of the statistic.
        """
        check_option("method", method, get_args(IntervalMethod))
        probability = validate_level(level)
        is_promoted = self.variance_ratio.dtype == np.float64 and not jax.enable_x64.value
        with jax.enable_x64(jax.enable_x64.value or (is_promoted and is_concrete(self, level))):
            lower, upper, is_one_sided = _compute_interval(self, (1 - probability) / 2, method)
        if not is_concrete(lower):
            return lower, upper
        if (min_resamples := math.ceil(2 / (1 - float(probability)) - 1.001)) > self.num_resamples:
            warn_convergence(
                f"An interval of level {float(probability):g} needs at least {min_resamples} "
                f"resamples, and is too narrow with {self.num_resamples}. Raise num_resamples."
            )
        elif method == "bca" and np.asarray(is_one_sided).any():
            warn_convergence(
                "All replicates are on one side of the estimate, so the BCa interval is "
                'unreliable. Try method="basic", and check that the scheme suits the statistic.'
            )
        return jax.device_get((lower, upper)) if is_promoted else (lower, upper)

    def summary(self, level: float = 0.95, method: IntervalMethod = "bca") -> Table:
        """Tabulate each scalar of the statistic, with its `interval(level, method)`.

        Raises:
            ValueError: if the result is traced or batched.
        """
        if not is_concrete(self) or self.variance_ratio.ndim:
            raise ValueError("summary() requires a single result: call it outside jit and vmap.")
        lower, upper = self.interval(level, method)
        tail_percent = 50 * (1 - float(level))
        trees = {
            "estimate": self.estimate,
            "standard_error": self.standard_error,
            "bias": self.bias,
            f"{tail_percent:.6g}%": lower,
            f"{100 - tail_percent:.6g}%": upper,
        }
        if _count_failures(self):
            trees["num_failed"] = self.num_failed
        columns = {name: flatten_to_float64(tree) for name, tree in trees.items()}
        formats: dict[str, str | list[str]] = {
            name: choose_number_formats(values, columns["standard_error"])
            for name, values in columns.items()
        }
        row_names = tuple(
            row_name
            for name, value in flatten_by_name(self.estimate, "statistic").items()
            for row_name in list_element_names(name, value.shape)
        )
        return Table(row_names, columns, formats | {"num_failed": ".0f"})

    @property
    def table(self) -> Table:
        """The default `summary`."""
        return self.summary()

    def _is_unbatched(self) -> bool:
        return not self.variance_ratio.ndim

    def __repr__(self) -> str:
        if not isinstance(self.variance_ratio, HostOrDeviceArray) or not is_concrete(self):
            return "BootstrapResult(...)"
        text = f"num_resamples={self.num_resamples}"
        if isinstance(self.estimate, HostOrDeviceArray):
            with np.printoptions(precision=4, threshold=16, edgeitems=2):
                for name in ("estimate", "standard_error"):
                    text += f", {name}={' '.join(str(np.asarray(getattr(self, name))).split())}"
        if num_failed := _count_failures(self):
            text += f", num_failed={num_failed}"
        return f"BootstrapResult({text})"


def summarize_replicates(
    estimate: PyTree, replicates: PyTree, acceleration: PyTree, variance_ratio: Array
) -> BootstrapResult:
    """Compute the standard error and bias of every leaf of a statistic."""
    stds = jax.tree.map(compute_std, estimate, replicates)
    biases = jax.tree.map(compute_bias, estimate, replicates)
    return BootstrapResult(
        estimate=estimate,
        replicates=replicates,
        standard_error=jax.tree.map(lambda std: variance_ratio**0.5 * std, stds),
        bias=jax.tree.map(lambda bias: variance_ratio * bias, biases),
        num_failed=jax.tree.map(lambda values: (~jnp.isfinite(values)).sum(0), replicates),
        acceleration=acceleration,
        variance_ratio=variance_ratio,
    )


def flatten_to_float64(tree: PyTree) -> np.ndarray:
    """Return all the scalars of a concrete tree as one host vector."""
    return np.concatenate([np.asarray(leaf, float).ravel() for leaf in jax.tree.leaves(tree)])


def warn_if_not_finite(result: BootstrapResult) -> None:
    """Warn if the replicates or the estimate of a concrete result have NaN or infinite values."""
    if num_failed := _count_failures(result):
        warn_convergence(
            f"The statistic is NaN or infinite on {num_failed} of {result.num_resamples} "
            "resamples. The standard error and bias exclude those, and so may be too small: see "
            "num_failed."
        )
    elif not np.isfinite(flatten_to_float64(result.estimate)).all():
        warn_convergence("The statistic of the original data is NaN or infinite.")


def _count_failures(result: BootstrapResult) -> int:
    return int(flatten_to_float64(result.num_failed).max(initial=0))


@functools.partial(jax.jit, static_argnames="method")
def _compute_interval(
    result: BootstrapResult, tail_probability: Array, method: IntervalMethod
) -> tuple[PyTree, PyTree, Array]:
    """Return the lower limits, the upper limits, and whether any replicates are one-sided."""
    if result.variance_ratio.ndim:
        return jax.vmap(lambda item: _compute_interval(item, tail_probability, method))(result)
    compute_limits = functools.partial(
        compute_confidence_limits,
        variance_ratio=jnp.asarray(result.variance_ratio),
        tail_probability=tail_probability,
        method=method,
    )
    estimates, structure = jax.tree.flatten(result.estimate)
    lower, upper, is_one_sided = [], [], jnp.asarray(False)
    for estimate, replicates, acceleration in zip(
        estimates, *map(jax.tree.leaves, (result.replicates, result.acceleration)), strict=True
    ):
        columns = replicates.reshape(len(replicates), estimate.size).T
        limits = jax.vmap(compute_limits)(estimate.ravel(), columns, acceleration.ravel())
        lower.append(limits.lower.reshape(estimate.shape))
        upper.append(limits.upper.reshape(estimate.shape))
        is_one_sided |= limits.is_one_sided.any()
    return jax.tree.unflatten(structure, lower), jax.tree.unflatten(structure, upper), is_one_sided
