"""The public `GaussianMixture`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxstat._core.execution import make_executor
from jaxstat._core.execution.memory import check_device_memory
from jaxstat._core.numerics import linalg
from jaxstat._core.numerics.double_word import DoubleWord
from jaxstat._core.pytree import (
    construct_unchecked,
    pytree,
    static,
)
from jaxstat._core.table import Table, choose_number_formats, preserve_precision
from jaxstat._core.tracing import get_float_dtype, is_concrete
from jaxstat._core.types import ArrayLike, DataLike, HostOrDeviceArray
from jaxstat._core.validation.arguments import (
    check_type,
    check_unbatched,
    require_key,
    validate_integer,
)
from jaxstat._core.validation.arrays import check_values, validate_float_array
from jaxstat._core.validation.input_schema import remove_schema
from jaxstat.mixture._gaussian.conditioning import condition_on_columns, impute_rows
from jaxstat.mixture._gaussian.coordinates import (
    Unconstrained,
    constrain_parameters,
    make_unconstrained,
)
from jaxstat.mixture._gaussian.density import (
    GaussianParameters,
    get_conditional_std,
    get_dense_factors,
)
from jaxstat.mixture._gaussian.sampling import sample_rows
from jaxstat.mixture._model.prediction import (
    compute_log_densities,
    compute_responsibilities,
    evaluate_rows,
    find_most_probable,
)

if TYPE_CHECKING:
    from numpyro.distributions import MixtureSameFamily


@pytree
class GaussianMixture(GaussianParameters):
    """A mixture of K Gaussians in D dimensions.

    The arguments may have leading batch axes, as posterior draws do; every method then returns
    those axes first. `means` and `covariances` are NumPy float64 arrays where float32 would lose
    precision. A method's `x` has shape `(N, D)`, or `(N,)` for one column, and its `missing` says
    whether NaN may mark missing values, which must be set explicitly under `jit`.

    Args:
        weights: `(K,)`, summing to 1.
        means: `(K, D)`, or `(K,)` for one column.
        covariances: `(K, D, D)`, or `(K,)` variances for one column.

    Raises:
        ValueError: if the shapes disagree, a weight is negative, the weights do not sum to 1, or a
            covariance is not positive definite.
    """

    log_weights: Array
    locations: DoubleWord
    cholesky_factors: Array
    """The Cholesky factors of the covariances, in the shape of their structure."""
    covariance: str = static()
    _public_fields = "weights", "means", "covariances"

    def __init__(self, weights: ArrayLike, means: ArrayLike, covariances: ArrayLike) -> None:
        weights = validate_float_array("weights", weights)
        means = validate_float_array("means", means)
        covariances = validate_float_array("covariances", covariances)
        shapes = weights.shape, means.shape, covariances.shape
        if means.shape == weights.shape:
            means = means[..., None]
        if means.shape[-1:] == (1,) and covariances.shape in (weights.shape, means.shape):
            covariances = covariances.reshape(*means.shape, 1)
        if (
            weights.ndim == 0
            or means.size == 0
            or means.shape[:-1] != weights.shape
            or covariances.shape != (*means.shape, means.shape[-1])
        ):
            raise ValueError(
                "weights, means and covariances must have shapes (K,), (K, D) and (K, D, D), "
                "but have {}, {} and {}.".format(*shapes)
            )
        check_values("weights", weights, lambda w: w >= 0, "at least 0")
        weight_sums = weights.sum(-1, keepdims=True)
        check_values("The sum of weights", weight_sums[..., 0], lambda s: abs(s - 1) < 0.01, "1")
        check_values("means", means, np.isfinite, "finite")
        vars(self).update(
            log_weights=_compute_log_weights(weights / weight_sums),
            locations=DoubleWord.split(means).with_low_part(),
            cholesky_factors=linalg.validate_and_factorize("covariances", covariances),
            covariance="full",
        )

    @property
    def means(self) -> HostOrDeviceArray:
        """The components' means, of shape `(K, D)`."""
        return self.locations.export(get_conditional_std(self))

    @property
    def covariances(self) -> HostOrDeviceArray:
        """The components' covariances, of shape `(K, D, D)` for every covariance type."""
        return linalg.export_covariance(get_dense_factors(self))

    def log_prob(self, x: DataLike, *, missing: bool | None = None) -> Array:
        """Return the `(N,)` log densities of the rows, over their observed values.

        Args:
            x: `(N, D)` rows, or a frame with the fitted columns.
            missing: whether NaN marks missing values; under `jit` it must be set for that.

        Raises:
            ValueError: if `x` has other columns than the model, or invalid values.
        """
        return evaluate_rows(compute_log_densities, self, x, missing)

    def responsibilities(self, x: DataLike, *, missing: bool | None = None) -> Array:
        """Return the `(N, K)` probabilities that each row came from each component.

        Args:
            x: `(N, D)` rows, or a frame with the fitted columns.
            missing: whether NaN marks missing values; under `jit` it must be set for that.

        Raises:
            ValueError: if `x` has other columns than the model, or invalid values.
        """
        return evaluate_rows(compute_responsibilities, self, x, missing).mT

    def predict(self, x: DataLike, *, missing: bool | None = None) -> Array:
        """Return the `(N,)` indices of the rows' most probable components.

        Args:
            x: `(N, D)` rows, or a frame with the fitted columns.
            missing: whether NaN marks missing values; under `jit` it must be set for that.

        Raises:
            ValueError: if `x` has other columns than the model, or invalid values.
        """
        return evaluate_rows(find_most_probable, self, x, missing)

    def impute(self, x: DataLike) -> HostOrDeviceArray:
        """Return `x` with each NaN replaced by its mean given the row's observed values."""
        return impute_rows(self, x, missing=True, is_pooled=False)

    def condition(
        self, columns: int | str | Sequence[int | str], values: DataLike
    ) -> "GaussianMixture":
        """Return the mixture over the other columns, given the values of `columns`.

        Args:
            columns: C indices, or names of the fitted data frame's columns.
            values: `(C,)`, or `(N, C)` for a batch of N mixtures.

        Raises:
            ValueError: if `columns` is not a proper subset of the columns, or `values` has another
                shape or is not finite.
        """
        return condition_on_columns(self, columns, values)

    def unconstrained(self) -> Unconstrained:
        """Return the parameters as a pytree without bounds, for an optimizer.

        Raises:
            ValueError: if this is a batch of mixtures.
        """
        check_unbatched(self, self.log_weights.shape[:-1])
        return make_unconstrained(self)

    @staticmethod
    def from_unconstrained(parameters: Unconstrained) -> "GaussianMixture":
        """Return the mixture at `parameters`: the result of `unconstrained`, after any updates."""
        check_type("parameters", parameters, Unconstrained)
        return cast(GaussianMixture, constrain_parameters(parameters))

    def to_numpyro(self) -> "MixtureSameFamily":
        """Return this mixture as a NumPyro distribution over `(D,)` rows, in working precision."""
        from numpyro import distributions

        means = self.locations.rounded()
        if linalg.is_diagonal(self.cholesky_factors):
            components = distributions.Normal(means, get_conditional_std(self)).to_event(1)
        else:
            components = distributions.MultivariateNormal(means, scale_tril=get_dense_factors(self))
        mixing = distributions.Categorical(logits=self.log_weights)
        return distributions.MixtureSameFamily(mixing, components)

    @require_key
    def sample(self, key: Array, num_samples: int) -> HostOrDeviceArray:
        """Return `(num_samples, D)` random rows.

        Raises:
            ValueError: if `num_samples` is not a positive integer, or exceeds the device's memory.
        """
        num_samples = validate_integer("num_samples", num_samples)
        num_values = num_samples * self.locations.high.size // self.num_components
        required_bytes = 4 * num_values * get_float_dtype().itemsize
        description = f"{num_samples:,} samples"
        check_device_memory(required_bytes, description, "Draw them in several calls.", self)
        rows = sample_rows(key, remove_schema(self), num_samples, make_executor(self))
        return rows.export(get_conditional_std(self).min(-2, keepdims=True))

    @property
    @preserve_precision
    def table(self) -> Table:
        """One row per component: its weight, and each column's mean and standard deviation."""
        names = self.names or range(self.dim)
        means, variances = np.asarray(self.means), np.diagonal(self.covariances, 0, -2, -1)
        mean_columns = {f"mean[{name}]": means[..., j] for j, name in enumerate(names)}
        sd_columns = {f"sd[{name}]": np.sqrt(variances[..., j]) for j, name in enumerate(names)}
        columns = {"weight": self.weights} | mean_columns | sd_columns
        table = self._make_table(range(self.num_components), columns)
        for (label, values), sd in zip(mean_columns.items(), sd_columns.values(), strict=True):
            table.formats[label] = choose_number_formats(values, sd / 100)
        return table

    def _get_input_scales(self) -> tuple[np.ndarray, np.ndarray]:
        # A batch of draws is represented by its first one.
        index = (0,) * (self.log_weights.ndim - 1)
        factors = np.asarray(self.cholesky_factors)[index]
        scales = np.diagonal(factors, 0, -2, -1) if self.structure.is_dense else factors[..., 0]
        return np.asarray(self.locations.high)[index], scales

    def __repr__(self) -> str:
        if not isinstance(self.log_weights, HostOrDeviceArray) or self.log_weights.ndim == 0:
            return f"GaussianMixture(covariance={self.covariance!r})"
        text = (
            f"num_components={self.num_components}, dim={self.dim}, covariance={self.covariance!r}"
        )
        if self.log_weights.ndim > 1:
            text += f", batch_shape={self.log_weights.shape[:-1]}"
        elif is_concrete(self):
            weights = np.exp(np.asarray(self.log_weights))
            with np.printoptions(precision=3, threshold=8, suppress=True):
                text += f", weights={weights}"
        return f"GaussianMixture({text})"


def construct_mixture(
    log_weights: Array, locations: DoubleWord, cholesky_factors: Array, covariance: str
) -> GaussianMixture:
    """Return the mixture with these stored fields, without validation."""
    return construct_unchecked(
        GaussianMixture,
        log_weights=log_weights,
        locations=locations,
        cholesky_factors=cholesky_factors,
        covariance=covariance,
    )


@jax.jit
def _compute_log_weights(weights: Array) -> Array:
    weights = weights.astype(get_float_dtype())
    return jnp.where(weights > 0, jnp.log(jnp.where(weights > 0, weights, 1)), -jnp.inf)
