"""The conjugate family for linear regression, with a known or an unknown noise variance."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.linalg import solve_triangular

from jaxstat._core.execution.memory import check_device_memory
from jaxstat._core.numerics import linalg, variates
from jaxstat._core.numerics.double_word import DoubleWord, call_in_float64
from jaxstat._core.pytree import InputSchemaMixin, construct_unchecked, format_repr, pytree
from jaxstat._core.tracing import get_float_dtype, to_device
from jaxstat._core.types import ArrayLike, DataLike, HostOrDeviceArray
from jaxstat._core.validation.arguments import check_unbatched, require_key, validate_integer
from jaxstat._core.validation.arrays import (
    validate_data,
    validate_hyperparameter,
    validate_mean_and_matrix,
    validate_positive,
)
from jaxstat._core.validation.input_schema import copy_schema, match_input, update_schema
from jaxstat.conjugate._least_squares import RegressionStatistics, get_gram_tolerance
from jaxstat.conjugate._linear_regression_update import (
    RegressionParameters,
    RegressionRows,
    RegressionUpdate,
    compute_log_predictive,
    compute_mean_and_covariance,
    factorize_prior,
    predict_mean_and_std,
    transform_normals,
    update_regression,
)

type RegressionData = DataLike | tuple[DataLike, DataLike] | RegressionStatistics


@pytree
class LinearRegression(InputSchemaMixin):
    """y = xβ + noise. There is no intercept, unless `x` has a column of ones.

    With `noise_variance`, β ~ N(mean, covariance). With `dof` and `scale` instead, the noise
    variance σ² ~ InverseGamma(dof / 2, scale / 2) and β ~ N(mean, σ² covariance).

    Outside `jit` the algebra is float64 and coefficients are returned as NumPy float64, because a
    general design cannot be centered and float32 does not resolve a column of timestamps.

    Args:
        mean: `(P,)`.
        covariance: `(P, P)` and positive definite, or a scalar for that multiple of the identity.
        noise_variance: the known σ².
        dof: the degrees of freedom of an unknown σ².
        scale: the scale of an unknown σ².

    Raises:
        ValueError: if a hyperparameter is invalid, or unless exactly one of `noise_variance` and
            the pair `dof`, `scale` is passed. The methods raise it for invalid data.
    """

    upper: DoubleWord
    """The precision of β is `upperᵀ @ upper` divided by the noise variance."""
    projected_target: DoubleWord
    """`upper @ mean`."""
    noise_scale: DoubleWord
    """The square root of `noise_variance` or of `scale`."""
    dof: Array | None
    checksum: Array
    """Of all the responses observed; NaN after an update from statistics."""

    def __init__(
        self,
        mean: ArrayLike,
        covariance: ArrayLike,
        *,
        noise_variance: ArrayLike | None = None,
        dof: ArrayLike | None = None,
        scale: ArrayLike | None = None,
    ) -> None:
        is_noise_known = noise_variance is not None
        if (dof is None, scale is None) != (is_noise_known, is_noise_known):
            raise ValueError("Pass either noise_variance, or both dof and scale.")
        mean, covariance = validate_mean_and_matrix(mean, "covariance", covariance)
        linalg.validate_and_factorize("covariance", covariance)
        name, noise = ("noise_variance", noise_variance) if is_noise_known else ("scale", scale)
        validate_hyperparameter(name, noise)
        parameters = call_in_float64(
            factorize_prior,
            mean,
            covariance,
            validate_positive(name, noise),
            np.array(is_noise_known),
        )
        dof = None if is_noise_known else validate_hyperparameter("dof", dof)
        vars(self).update(_make_fields(parameters._replace(dof=dof), np.zeros(3)))

    @property
    def mean(self) -> HostOrDeviceArray:
        """The mean of β, `(P,)`."""
        return self._call_in_float64(compute_mean_and_covariance)[0]

    @property
    def covariance(self) -> HostOrDeviceArray:
        """The covariance of β, `(P, P)`; divided by the noise variance if that is unknown."""
        return self._call_in_float64(compute_mean_and_covariance)[1]

    @property
    def noise_variance(self) -> Array | None:
        """The known noise variance, or None."""
        return self.noise_scale.rounded() ** 2 if self.dof is None else None

    @property
    def scale(self) -> Array | None:
        """The scale of an unknown noise variance, or None."""
        return None if self.dof is None else self.noise_scale.rounded() ** 2

    def update(
        self,
        data: RegressionData,
        y: DataLike | None = None,
        *,
        sample_weight: DataLike | None = None,
    ) -> "LinearRegression":
        """Return the posterior.

        Args:
            data: the `(N, P)` design x, the pair `(x, y)`, or `RegressionStatistics`.
            y: the `(N,)` responses, if `data` is x.
            sample_weight: `(N,)` frequency weights; not allowed with statistics.
        """
        update = self._compute_update(data, y, sample_weight)
        posterior = construct_unchecked(
            LinearRegression, **_make_fields(update.posterior, update.checksum)
        )
        if isinstance(data, RegressionStatistics):
            return copy_schema(posterior, self)
        return update_schema(posterior, self, _split_pair(data, y)[0])

    def predict(self, x: DataLike) -> HostOrDeviceArray:
        """Return the mean of xβ at each row of the `(N, P)` design `x`."""
        return self._call_in_float64(predict_mean_and_std, self._validate_design(x))[0]

    def std(self, x: DataLike) -> HostOrDeviceArray:
        """Return the standard deviation of xβ at each row; infinite if `dof` is at most 2."""
        return self._call_in_float64(predict_mean_and_std, self._validate_design(x))[1]

    def log_predictive(
        self, new: DataLike | tuple[DataLike, DataLike], y: DataLike | None = None
    ) -> Array:
        """Return the log predictive density of each y at its x, given as `x, y` or as a pair."""
        rows = self._validate_data(new, y, None)
        return jnp.asarray(self._call_in_float64(compute_log_predictive, rows), get_float_dtype())

    def log_evidence(
        self,
        data: RegressionData,
        y: DataLike | None = None,
        *,
        sample_weight: DataLike | None = None,
    ) -> Array:
        """Return the joint log marginal density of y given x, for data given as for `update`."""
        return jnp.asarray(
            self._compute_update(data, y, sample_weight).log_evidence, get_float_dtype()
        )

    @require_key
    def sample(self, key: Array, num_samples: int) -> tuple[HostOrDeviceArray, Array]:
        """Return draws of β, `(num_samples, P)`, and of the noise variance, `(num_samples,)`."""
        num_columns, num_samples = (
            self._get_num_columns(),
            validate_integer("num_samples", num_samples),
        )
        required_bytes = 64 * num_samples * (num_columns + 4)
        check_device_memory(required_bytes, f"{num_samples:,} samples", "Lower num_samples.", self)
        normals, noise_stds = _sample_normals_and_noise(key, self, num_samples)
        return self._call_in_float64(transform_normals, normals, noise_stds), noise_stds**2

    @property
    def _public_fields(self) -> tuple[str, ...]:
        noise_names = ("noise_variance",) if self.dof is None else ("dof", "scale")
        return "mean", "covariance", *noise_names

    def __repr__(self) -> str:
        return format_repr(self, *self._public_fields)

    def _get_input_scales(self) -> tuple[np.ndarray, np.ndarray]:
        # A column of `upper` has the norm of the design's column, which bounds its values.
        upper, noise_std = self.upper.to_numpy(), self.noise_scale.to_numpy()
        noise_std = noise_std if self.dof is None else noise_std / np.sqrt(np.asarray(self.dof))
        mean = solve_triangular(upper, self.projected_target.to_numpy(), check_finite=False)
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.linalg.norm(upper, axis=0), noise_std / np.abs(mean)

    def _call_in_float64[Result](
        self, function: Callable[..., Result], *arguments: object
    ) -> Result:
        """Return `function(parameters, *arguments)`, with each double-word value as one array."""
        fields = self.upper, self.projected_target, self.noise_scale, self.dof
        return call_in_float64(function, RegressionParameters._make(fields), *arguments)

    def _compute_update(
        self, data: RegressionData, y: DataLike | None, sample_weight: DataLike | None
    ) -> RegressionUpdate:
        validated = self._validate_data(data, y, sample_weight)
        return self._call_in_float64(
            update_regression, self.checksum, validated, get_gram_tolerance()
        )

    def _get_num_columns(self) -> int:
        """Return P, or raise `ValueError` for a batch that `vmap` returned."""
        check_unbatched(self, self.projected_target.high.shape[:-1])
        return len(self.projected_target.high)

    def _validate_design(self, x: DataLike) -> HostOrDeviceArray:
        num_columns = self._get_num_columns()
        design, _ = validate_data(match_input(x, self))
        if design.shape[1] != num_columns:
            raise ValueError(f"x has shape {np.shape(x)}, but must be (rows, {num_columns}).")
        return design

    def _validate_data(
        self, data: RegressionData, y: DataLike | None, sample_weight: DataLike | None
    ) -> RegressionRows | RegressionStatistics:
        num_columns = self._get_num_columns()
        if isinstance(data, RegressionStatistics):
            if data.gram.shape != (num_columns,) * 2 or y is not None or sample_weight is not None:
                raise ValueError(
                    f"Statistics must have {num_columns} columns, and be passed without y or "
                    "sample_weight."
                )
            return data
        x, y = _split_pair(data, y)
        design, weights = validate_data(match_input(x, self), sample_weight, allow_none_used=True)
        if np.shape(y) != (len(design),) or design.shape[1] != num_columns:
            raise ValueError(
                f"x and y must have shapes (rows, {num_columns}) and (rows,), but have "
                f"{np.shape(x)} and {np.shape(y)}."
            )
        responses, _ = validate_data(y, sample_weight, name="y", allow_none_used=True)
        return RegressionRows(design, responses[:, 0], weights)


def _split_pair(
    data: DataLike | tuple[DataLike, DataLike], y: DataLike | None
) -> tuple[DataLike, DataLike]:
    if y is not None:
        return data, y
    if not isinstance(data, tuple) or len(data) != 2:
        raise ValueError("Pass the data as x, y or as the pair (x, y).")
    return data


def _make_fields(
    parameters: RegressionParameters, checksum: HostOrDeviceArray
) -> dict[str, object]:
    return {
        "upper": DoubleWord.split(parameters.upper).with_low_part(),
        "projected_target": DoubleWord.split(parameters.projected_target).with_low_part(),
        "noise_scale": DoubleWord.split(parameters.noise_scale).with_low_part(),
        "dof": None if parameters.dof is None else to_device(parameters.dof),
        "checksum": to_device(checksum),
    }


@functools.partial(jax.jit, static_argnames="num_samples")
def _sample_normals_and_noise(
    key: Array, regression: LinearRegression, num_samples: int
) -> tuple[Array, Array]:
    """Return `(P, num_samples)` standard normals and draws of the noise standard deviation."""
    gamma_key, normal_key = jax.random.split(key)
    noise_stds = jnp.full(num_samples, regression.noise_scale.rounded())
    if regression.dof is not None:
        gammas, _ = variates.gamma(gamma_key, jnp.full(num_samples, regression.dof / 2))
        noise_stds /= jnp.sqrt(2 * gammas)
    shape = len(regression.projected_target.high), num_samples
    return jax.random.normal(normal_key, shape), noise_stds
