"""Bayesian model averaging: models weighted by their posterior probabilities."""

from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PyTree

from jaxstat import mixture
from jaxstat._core.numerics.double_word import call_in_float64
from jaxstat._core.pytree import format_repr, pytree, static
from jaxstat._core.table import Table, TableMixin
from jaxstat._core.tracing import is_concrete, to_device
from jaxstat._core.types import DataLike, HostOrDeviceArray
from jaxstat._core.user_code.callables import StaticValue
from jaxstat._core.validation.arrays import check_values, validate_float_array
from jaxstat.conjugate import LinearRegression
from jaxstat.ensemble._evidence_validation import (
    MIXTURE_TYPES,
    PerModel,
    check_models,
    validate_list,
    validate_log_evidences,
    validate_scalars,
)
from jaxstat.mixture._api.posterior import NUM_PREDICTIVE_DRAWS
from jaxstat.mixture._gaussian.conversion import merge_mixtures


def average(
    models: PerModel[PyTree],
    log_evidences: PerModel[float | Array | mixture.Evidence] | None = None,
    *,
    prior: PerModel[float] | None = None,
    bic: PerModel[float] | None = None,
    features: PerModel[Callable | None] | None = None,
) -> "Average":
    """Weight models of the same data by their posterior probabilities.

    Args:
        models: a list or dict of spline fits, spline posteriors and updated linear regressions; or
            of mixtures, their fits and their posteriors.
        log_evidences: numbers, or results of `mixture.log_evidence`. The default is a spline fit's
            `log_evidence`, and minus half the BIC of a mixture's fit.
        prior: the models' prior probabilities, up to a common factor; by default equal.
        bic: an alternative to `log_evidences`; lower is better.
        features: for each model, None or a function from x to the columns that it was fitted to.

    Returns:
        The models with their weights, and methods for averaged predictions.

    Raises:
        ValueError: if the evidences are not comparable, because the models are of different data or
            have different improper priors.
    """

    def convert_argument(name: str, values: PerModel | None) -> list | None:
        return None if values is None else validate_list(name, values, models)

    model_list = validate_list("models", models, models)
    check_models(model_list)
    log_likelihoods = validate_log_evidences(
        model_list, convert_argument("log_evidences", log_evidences), convert_argument("bic", bic)
    )
    prior_weights = validate_scalars(
        "prior", convert_argument("prior", prior) or [1.0] * len(models)
    )
    check_values(
        "prior", prior_weights, lambda p: (p >= 0) & (p < np.inf), "finite and nonnegative"
    )
    if is_concrete(log_likelihoods, prior_weights):
        is_possible = np.isfinite(np.asarray(log_likelihoods)) & (np.asarray(prior_weights) > 0)
        if not is_possible.any():
            raise ValueError("No model has both a positive prior and a finite log evidence.")
    functions = convert_argument("features", features) or [None] * len(models)
    if not all(function is None or callable(function) for function in functions):
        raise ValueError("features must contain None or a function of x for each model.")
    log_weights = call_in_float64(_compute_log_posterior, log_likelihoods, prior_weights)
    return Average(
        models=tuple(
            model.model if isinstance(model, mixture.Fit) else model for model in model_list
        ),
        log_weights=to_device(log_weights),
        features=tuple(
            None if function is None else StaticValue(function) for function in functions
        ),
        names=tuple(map(str, models)) if isinstance(models, Mapping) else None,
    )


@pytree
class Average(TableMixin):
    """Models and their posterior probabilities. Only `log_prob` and `density` apply to mixtures."""

    models: tuple[PyTree, ...]
    log_weights: Array
    features: tuple[StaticValue | None, ...] = static()
    names: tuple[str, ...] | None = static()
    _public_fields = ("weights",)

    @property
    def weights(self) -> Array:
        """The posterior probability of each model, `(M,)`."""
        return jnp.exp(self.log_weights)

    def predict(self, x: DataLike) -> HostOrDeviceArray:
        """Return the posterior mean of the regression function at `x`."""
        means = self._call_models("predict", x)
        mean = call_in_float64(_compute_mean, self.log_weights, means)
        return mean if any(isinstance(values, np.ndarray) for values in means) else to_device(mean)

    def within_variance(self, x: DataLike) -> Array:
        """Return the weighted mean of the models' posterior variances at `x`."""
        stds = self._call_models("std", x)
        return to_device(call_in_float64(_compute_within_variance, self.log_weights, stds))

    def between_variance(self, x: DataLike) -> Array:
        """Return the weighted variance of the models' posterior means at `x`."""
        means = self._call_models("predict", x)
        return to_device(call_in_float64(_compute_between_variance, self.log_weights, means))

    def std(self, x: DataLike) -> Array:
        """Return the posterior standard deviation at `x`, which includes both variances."""
        means, stds = self._call_models("predict", x), self._call_models("std", x)
        return to_device(call_in_float64(_compute_std, self.log_weights, means, stds))

    def log_prob(self, x: DataLike, y: DataLike | None = None) -> Array:
        """Return the log predictive density of each y at its x; for mixtures, of each row of x."""
        if (y is None) != self._has_mixtures:
            raise ValueError("log_prob takes x and y for regressions, and only x for mixtures.")
        log_densities = self._call_models("log_prob", x, *(() if y is None else (y,)))
        return _compute_log_mixture(self.log_weights, log_densities)

    @property
    def density(self) -> mixture.GaussianMixture:
        """An average of mixtures as one mixture, with about 4,000 draws of any posteriors."""
        if not self._has_mixtures:
            raise ValueError("Only an average of mixtures has a density; use log_prob(x, y).")
        weights = np.full(len(self.models), 1 / len(self.models))
        weights = np.asarray(self.weights) if is_concrete(self.log_weights) else weights
        draw_counts = np.maximum(np.ceil(NUM_PREDICTIVE_DRAWS * weights).astype(int), 1)
        mixtures = [
            model._subsample_draws(num_draws) if isinstance(model, mixture.Posterior) else model
            for model, num_draws in zip(self.models, draw_counts, strict=True)
        ]
        return merge_mixtures(mixtures, self.log_weights)

    @property
    def table(self) -> Table:
        """The weight of each model."""
        names = [f"{index} {type(model).__name__}" for index, model in enumerate(self.models)]
        return self._make_table(self.names or names, {"weight": self.weights})

    def _is_unbatched(self) -> bool:
        return self.log_weights.ndim == 1

    def _get_caption(self) -> str:
        return "Average"

    def __repr__(self) -> str:
        return format_repr(self, "weights") if is_concrete(self) else "Average(...)"

    @property
    def _has_mixtures(self) -> bool:
        return isinstance(self.models[0], MIXTURE_TYPES)

    def _call_models(self, method: str, x: DataLike, *y: DataLike) -> list[HostOrDeviceArray]:
        """Call `method` of every model on its features of `x`."""
        if self._has_mixtures and method != "log_prob":
            raise ValueError("Mixtures' labels are not comparable: use log_prob(x) or density.")
        results = []
        for index, (model, features) in enumerate(zip(self.models, self.features, strict=True)):
            is_predictive = isinstance(model, LinearRegression) and method == "log_prob"
            if not hasattr(model, name := "log_predictive" if is_predictive else method):
                raise ValueError(f"models[{index}], a {type(model).__name__}, has no {method}.")
            values = getattr(model, name)(x if features is None else features.value(x), *y)
            results.append(validate_float_array(f"models[{index}].{method}", values))
        if len(shapes := {values.shape for values in results}) > 1:
            raise ValueError(f"The models' {method} must return one shape; got {shapes}.")
        return results


@jax.jit
def _compute_log_posterior(log_evidences: Array, prior: Array) -> Array:
    return jax.nn.log_softmax(log_evidences - log_evidences.max() + jnp.log(prior))


def _average_models(log_weights: Array, values: Array) -> Array:
    weights = jnp.expand_dims(jax.nn.softmax(log_weights), range(1, values.ndim))
    return (weights * jnp.where(weights > 0, values, 0)).sum(0)


@jax.jit
def _compute_mean(log_weights: Array, means: list[Array]) -> Array:
    stacked_means = jnp.stack(means)
    origin = stacked_means[log_weights.argmax()]
    return origin + _average_models(log_weights, stacked_means - origin[None])


@jax.jit
def _compute_within_variance(log_weights: Array, stds: list[Array]) -> Array:
    return _average_models(log_weights, jnp.stack(stds) ** 2)


@jax.jit
def _compute_between_variance(log_weights: Array, means: list[Array]) -> Array:
    differences = jnp.stack(means) - _compute_mean(log_weights, means)[None]
    return _average_models(log_weights, differences**2)


@jax.jit
def _compute_std(log_weights: Array, means: list[Array], stds: list[Array]) -> Array:
    within_variance = _compute_within_variance(log_weights, stds)
    return jnp.sqrt(within_variance + _compute_between_variance(log_weights, means))


@jax.jit
def _compute_log_mixture(log_weights: Array, log_densities: list[Array]) -> Array:
    terms = [weight + values for weight, values in zip(log_weights, log_densities, strict=True)]
    return jax.nn.logsumexp(jnp.stack(terms), 0)
