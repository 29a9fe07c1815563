"""The methods that fits, posteriors and their terms share."""

import math
from typing import Literal, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxstat._core.execution import Executor, make_executor
from jaxstat._core.execution.memory import check_device_memory
from jaxstat._core.numerics.double_word import DoubleWord
from jaxstat._core.pytree import InputSchemaMixin, pytree, static
from jaxstat._core.tracing import get_float_dtype
from jaxstat._core.types import ArrayLike, DataLike, HostOrDeviceArray
from jaxstat._core.validation.arguments import check_option, require_key, validate_integer
from jaxstat._core.validation.arrays import validate_at_least_1d, validate_data, validate_level
from jaxstat._core.validation.input_schema import has_unresolved_scale, match_input, set_schema
from jaxstat.spline import _curve_queries as queries
from jaxstat.spline._basis import BSpline, get_basis_sizes
from jaxstat.spline._curve_distribution import CurveDistribution, extract_term
from jaxstat.spline._statistics import validate_pairs
from jaxstat.spline._validation import validate_noise_variance


class Predictions(InputSchemaMixin):
    """The predictions of a fit, a posterior or one of their terms.

    `x` is `(N,)`, or `(N, J)` for an additive model. Results are `(N,)`, with a last axis for the
    responses if y had one. `derivative` is the order of a derivative by a single column. The
    methods raise `ValueError` if `x` is not finite or does not have the model's columns.
    """

    bases: tuple[BSpline, ...]
    distribution: CurveDistribution
    """With an axis for the responses."""
    is_single_response: bool
    has_noise_variance: bool
    """Whether the model's noise variance applies to new rows."""

    @property
    def basis(self) -> BSpline | tuple[BSpline, ...]:
        """The basis, or one for each column of an additive model."""
        return self.bases[0] if len(self.bases) == 1 else self.bases

    @property
    def coefficients(self) -> HostOrDeviceArray:
        """The posterior mean, for each basis in order; the first basis includes the intercept."""
        mean, first_basis_size = self.distribution.mean, self.bases[0].num_basis
        return self._to_output(self.distribution.unstandardize_coefficients(mean, first_basis_size))

    @property
    def intercept(self) -> HostOrDeviceArray:
        """The mean of the fitted curve over the data, to which the terms add."""
        distribution = self.distribution
        mean = (distribution.basis_means * distribution.mean).sum(-1)
        return self._to_output(distribution.origin + distribution.scale * mean)

    def term(self, column: int | str) -> "Band":
        """Return the curve of one column, centered to mean zero over the data.

        Args:
            column: its index, or its name in the fitted data frame.

        Raises:
            ValueError: if the model has no such column.
        """
        if isinstance(column, str):
            if column not in (self.names or ()):
                raise ValueError(f"column is {column!r}, but the model's names are {self.names}.")
            column = (self.names or ()).index(column)
        index, sizes = validate_integer("column", column, 0), get_basis_sizes(self.bases)
        if index >= len(sizes):
            raise ValueError(f"column is {index}, but the model has {len(sizes)} terms.")
        distribution = extract_term(self.distribution, sum(sizes[:index]), sum(sizes[: index + 1]))
        band = Band((self.bases[index],), distribution, self.is_single_response, False)
        names = self.names and (self.names[index],)
        return set_schema(band, names, self.requires_float64 and has_unresolved_scale(band))

    def predict(self, x: DataLike, *, derivative: int = 0) -> HostOrDeviceArray:
        """Return the posterior mean of the curve, or of its `derivative`, at each x."""
        query = self._make_query(x, derivative)
        return self._to_output(queries.run_query(queries.predict_mean, query), derivative)

    def std(self, x: DataLike, *, derivative: int = 0) -> Array:
        """Return the posterior standard deviation of the curve, or of its `derivative`."""
        query = self._make_query(x, derivative)
        return self._move_responses_last(queries.run_query(queries.predict_std, query))

    def interval(
        self,
        x: DataLike,
        level: ArrayLike = 0.95,
        kind: Literal["curve", "observation", "simultaneous"] = "curve",
        *,
        derivative: int = 0,
        noise_variance: DataLike | None = None,
    ) -> tuple[HostOrDeviceArray, HostOrDeviceArray]:
        """Return the lower and upper bounds of a central credible interval.

        Args:
            x: the rows to predict at.
            level: the interval's probability.
            kind: "curve" covers the curve at each x, "observation" a new y at each x, and
                "simultaneous" the curve at all of `x` jointly.
            derivative: the order of the derivative; 0 for "observation".
            noise_variance: of the new observations, if it differs from the model's.

        Raises:
            ValueError: if an argument is invalid, or `noise_variance` is required and missing.
        """
        check_option("kind", kind, queries.INTERVAL_FUNCTIONS)
        tail_probability, noise_stds = (np.float64(1) - validate_level(level)) / 2, None
        if kind == "observation":
            if derivative:
                raise ValueError('derivative must be 0 for kind="observation".')
            noise_stds = self._validate_noise(x, noise_variance)
        inputs = queries.ResponseInputs(noise_stds=noise_stds)
        query = self._make_query(x, derivative, inputs, tail_probability)
        lower, upper = queries.run_query(queries.INTERVAL_FUNCTIONS[kind], query)
        return self._to_output(lower, derivative), self._to_output(upper, derivative)

    @require_key
    def sample(
        self, key: Array, x: DataLike, num_samples: int, *, derivative: int = 0
    ) -> HostOrDeviceArray:
        """Return `(num_samples, N)` curves, or their `derivative`, drawn from the posterior."""
        x, num_samples = match_input(x, self), validate_integer("num_samples", num_samples)
        distribution = self.distribution
        num_values = num_samples * math.prod(np.shape(x)) * distribution.scale.size
        check_device_memory(
            4 * num_values * get_float_dtype().itemsize,
            f"{num_samples:,} curves",
            "Lower num_samples, or pass fewer rows of x.",
            distribution,
        )
        rank = 1 if distribution.is_sampled else distribution.factor.shape[-1]
        normals = jax.random.normal(key, (distribution.scale.shape[-1], rank, num_samples))
        query = self._make_query(x, derivative, queries.ResponseInputs(normals=normals))
        return self._to_output(queries.run_query(queries.sample_curves, query), derivative)

    def log_prob(
        self, x: DataLike, y: DataLike, *, noise_variance: DataLike | None = None
    ) -> Array:
        """Return the log predictive density of each y at its x.

        Args:
            x: the new rows.
            y: their responses, `(N,)` or `(N, Y)`.
            noise_variance: of the new rows, if it differs from the model's.

        Raises:
            ValueError: if the shapes do not match, or `noise_variance` is required and missing.
        """
        x = match_input(x, self)
        responses = validate_pairs(
            validate_at_least_1d("x", x), validate_at_least_1d("y", y), None
        ).y
        if responses.shape[1] != (num_responses := self.distribution.scale.shape[-1]):
            raise ValueError(
                f"y has shape {np.shape(y)}, but the model has {num_responses} responses."
            )
        noise_stds = self._validate_noise(x, noise_variance)
        inputs = queries.ResponseInputs(y=DoubleWord.split(responses.T), noise_stds=noise_stds)
        query = self._make_query(x, 0, inputs)
        return self._move_responses_last(queries.run_query(queries.compute_log_density, query))

    def _validate_noise(self, x: DataLike, noise_variance: DataLike | None) -> Array | None:
        """Return `(Y, N)` noise standard deviations, or None to use the model's."""
        if noise_variance is not None:
            num_responses, num_rows = self.distribution.scale.shape[-1], (np.shape(x) or (1,))[0]
            noise_stds = validate_noise_variance(noise_variance, num_rows, num_responses)
            return jnp.broadcast_to(noise_stds, (num_responses, num_rows))
        if not self.has_noise_variance:
            raise ValueError(
                "noise_variance is required for the new rows, because this is a single term or "
                "was fitted with a noise variance per row."
            )
        return None

    def _make_query(
        self,
        x: DataLike,
        derivative: int,
        inputs: queries.ResponseInputs | None = None,
        tail_probability: Array | None = None,
    ) -> queries.CurveQuery:
        x, derivative = match_input(x, self), validate_integer("derivative", derivative, 0)
        rows, _ = validate_data(x, allow_scalar=True)
        if rows.shape[1] != len(self.bases):
            raise ValueError(f"x has shape {np.shape(x)}, but must be (rows, {len(self.bases)}).")
        if derivative and len(self.bases) > 1:
            raise ValueError("derivative requires a single column: use .term(column).")
        return queries.CurveQuery(
            bases=self.bases,
            distribution=self.distribution,
            rows=DoubleWord.split(rows.T),
            inputs=inputs or queries.ResponseInputs(),
            tail_probability=tail_probability,
            derivative=derivative,
            executor=self._make_executor().divide(self.distribution.scale.size),
        )

    def _get_input_scales(self) -> tuple[np.ndarray, np.ndarray]:
        locations, scales = [], []
        for basis in self.bases:
            offsets = np.unique(np.asarray(basis.offsets)).astype(np.float64)
            knots, widths = np.asarray(basis.origin.high) + offsets[1:], np.diff(offsets)
            index = np.argmax(np.abs(knots) / widths) if len(widths) else None
            locations.append(0.0 if index is None else knots[index])
            scales.append(1.0 if index is None else widths[index])
        return np.array(locations), np.array(scales)

    def _make_executor(self) -> Executor:
        return make_executor(self.distribution)

    def _to_output(self, values: DoubleWord, derivative: int = 0) -> HostOrDeviceArray:
        """Return `values` in a precision that resolves them, with the responses last."""
        scale = self.distribution.scale
        scale = scale[(..., *(None,) * (values.high.ndim - scale.ndim))]
        return self._move_responses_last(values.rounded() if derivative else values.export(scale))

    def _move_responses_last[T: HostOrDeviceArray](self, values: T) -> T:
        axis = self.distribution.scale.ndim - 1
        if self.is_single_response:
            return cast(T, values.squeeze(axis))
        return cast(T, values.transpose(*range(axis), *range(axis + 1, values.ndim), axis))


@pytree
class Band(Predictions):
    """One term of a model, with the predictions of a fit."""

    bases: tuple[BSpline, ...]
    distribution: CurveDistribution
    is_single_response: bool = static()
    has_noise_variance: bool = static()

    def __repr__(self) -> str:
        return f"Band(num_basis={self.bases[0].num_basis})"
