"""B-spline bases and curves."""

import functools
from collections.abc import Sequence
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxstat._core.data.origin import compute_origin_and_range
from jaxstat._core.execution.memory import check_device_memory
from jaxstat._core.numerics.double_word import DoubleWord
from jaxstat._core.pytree import construct_unchecked, format_repr, pytree, static
from jaxstat._core.tracing import get_float_dtype, is_concrete, to_device
from jaxstat._core.types import ArrayLike, DataLike, HostOrDeviceArray
from jaxstat._core.validation.arguments import check_option, check_type, validate_integer
from jaxstat._core.validation.arrays import (
    check_values,
    validate_at_least_1d,
    validate_data,
    validate_float_array,
)
from jaxstat._core.validation.frames import ColumnNames
from jaxstat.spline._de_boor import (
    LocalBasis,
    densify_design,
    evaluate_local_basis,
    multiply_design,
)
from jaxstat.spline._knot_vectors import compute_range, make_quantile_knots, make_uniform_knots
from jaxstat.spline._roughness import check_roughness_defined, compute_roughness_factor


@pytree
class BSpline:
    """A B-spline basis. Outside its range, every function extrapolates linearly.

    Args:
        knots: the full knot vector, as in SciPy: the range runs from `knots[degree]` to
            `knots[-degree - 1]`, and there are `len(knots) - degree - 1` functions.
        degree: the polynomial degree.

    Raises:
        ValueError: if `knots` is too short, not finite, decreasing or has an empty range.
    """

    origin: DoubleWord
    offsets: Array
    """The knots minus `origin`."""
    degree: int = static()

    def __init__(self, knots: ArrayLike, degree: int = 3) -> None:
        knots, degree = validate_float_array("knots", knots), validate_integer("degree", degree, 0)
        if knots.ndim != 1 or len(knots) < 2 * degree + 2:
            raise ValueError(
                f"knots must be the full knot vector, with at least {2 * degree + 2} entries for "
                f"degree {degree}; got shape {knots.shape}. BSpline.from_data builds one."
            )
        check_values("knots", knots, np.isfinite, "finite")
        check_values("knots", knots, lambda k: np.diff(k, prepend=k[0]) >= 0, "non-decreasing")
        if is_concrete(knots):
            knots = np.asarray(knots)
            if knots[degree] == knots[-degree - 1]:
                raise ValueError(
                    f"knots must span a non-empty range, but both bounds are {knots[degree]}."
                )
        origin = DoubleWord.split(knots[degree : degree + 1]).with_low_part()[0]
        offsets = jax.device_put((knots - knots[degree]).astype(get_float_dtype()))
        vars(self).update(origin=origin, offsets=offsets, degree=degree)

    @classmethod
    def from_data(
        cls,
        x: DataLike,
        num_basis: int,
        *,
        degree: int = 3,
        spacing: Literal["uniform", "quantile"] = "uniform",
        sample_weight: DataLike | None = None,
    ) -> "BSpline":
        """Return a basis over the range of `x`.

        Args:
            x: `(N,)`.
            num_basis: the number of functions, above `degree`.
            degree: the polynomial degree.
            spacing: "uniform" knots extend past both bounds, as for P-splines. "quantile" knots
                repeat at the bounds; if ties would make interior knots coincide, they are
                quantiles of the distinct values.
            sample_weight: `(N,)` frequency weights.

        Raises:
            ValueError: if `x` is constant or an argument is invalid.
        """
        column, weights = _validate_column(x, sample_weight)
        check_option("spacing", spacing, ("uniform", "quantile"))
        degree = validate_integer("degree", degree, 0)
        num_basis = validate_integer("num_basis", num_basis, degree + 1)
        basis, is_varying = make_basis_from_data(column, weights, num_basis, degree, spacing)
        check_columns_vary(is_varying)
        return basis

    @property
    def num_basis(self) -> int:
        """The number of basis functions."""
        return self.offsets.shape[-1] - self.degree - 1

    @property
    def knots(self) -> HostOrDeviceArray:
        """The full knot vector."""
        knots = self.origin[..., None] + self.offsets
        return knots.export(jnp.ptp(self.offsets, -1, keepdims=True) / self.num_basis)

    def __call__(self, x: DataLike, derivative: int = 0) -> Array:
        """Return the `(N, num_basis)` matrix of every function, or its `derivative`, at each x."""
        (column, _), derivative = _validate_column(x), validate_integer("derivative", derivative, 0)
        required_bytes = 2 * len(column.high) * self.num_basis * get_float_dtype().itemsize
        hint = "spline.fit and spline.statistics do not store it."
        check_device_memory(required_bytes, "The basis matrix", hint, self)
        return _compute_basis_matrix(self, column, derivative)

    basis = __call__

    def penalty(self) -> Array:
        """Return the matrix S for which βᵀSβ is the roughness, zero for linear functions.

        On uniform knots the roughness is the sum of the squared second differences of β.

        Raises:
            ValueError: if the basis has under 3 functions or is discontinuous.
        """
        check_roughness_defined(self.offsets, self.degree)
        return _compute_penalty(self)

    def __repr__(self) -> str:
        return format_repr(self, "num_basis", "degree", "knots")


@pytree
class Curve:
    """A callable spline curve. Gradients reach its coefficients but not its knots.

    Args:
        basis: the B-spline basis.
        coefficients: `(num_basis,)`, or `(num_basis, Y)` for several curves.

    Raises:
        ValueError: if `coefficients` does not have one row per basis function.
    """

    basis: BSpline
    coefficients: Array

    def __init__(self, basis: BSpline, coefficients: ArrayLike) -> None:
        check_type("basis", basis, BSpline)
        coefficients = validate_float_array("coefficients", coefficients)
        if coefficients.shape[:1] != (basis.num_basis,):
            raise ValueError(
                f"coefficients has shape {coefficients.shape}, but the basis has "
                f"{basis.num_basis} functions."
            )
        vars(self).update(basis=basis, coefficients=to_device(coefficients))

    def __call__(self, x: DataLike, derivative: int = 0) -> Array:
        """Return the curve, or its `derivative`, at each x: `(N,)` or `(N, Y)`."""
        column, _ = _validate_column(x)
        return _evaluate_curves(self, column, validate_integer("derivative", derivative, 0))


def _validate_column(
    x: DataLike, sample_weight: DataLike | None = None
) -> tuple[DoubleWord, HostOrDeviceArray | None]:
    """Return one column of data and its weights. A scalar is one row."""
    rows, weights = validate_data(validate_at_least_1d("x", x), sample_weight)
    if rows.shape[1] != 1:
        raise ValueError(f"x must be one column; got shape {rows.shape}.")
    return DoubleWord.split(rows[:, 0]), weights


def check_columns_vary(is_varying: Array, names: ColumnNames | None = None) -> None:
    """Raise `ValueError` if a column of x is constant. `is_varying` has one entry per column."""
    if is_concrete(is_varying) and not (flags := np.atleast_1d(is_varying)).all():
        index = flags.argmin()
        name = "x" if len(flags) == 1 else f"Column {repr(names[index]) if names else index} of x"
        raise ValueError(f"{name} is constant, so no curve can be fitted to it.")


@functools.partial(jax.jit, static_argnames=("num_basis", "degree", "spacing"))
def make_basis_from_data(
    column: DoubleWord, weights: Array | None, num_basis: int, degree: int, spacing: str
) -> tuple[BSpline, Array]:
    """Return the basis of `BSpline.from_data` for a validated column, and whether it varies."""
    rows, origin, max_distance = compute_origin_and_range(column[None], weights)
    values = rows[0] - origin[0]
    if spacing == "uniform":
        lower, upper = compute_range(values, None if weights is None else weights > 0)
        offsets = make_uniform_knots(lower, upper, num_basis, degree)
    else:
        weights = jnp.ones_like(values) if weights is None else weights.astype(values.dtype)
        offsets = make_quantile_knots(values, weights, num_basis, degree)
    return construct_unchecked(
        BSpline, origin=origin[0], offsets=offsets, degree=degree
    ), max_distance[0] > 0


def get_basis_sizes(bases: Sequence[BSpline]) -> tuple[int, ...]:
    """Return the number of functions in each basis."""
    return tuple(basis.num_basis for basis in bases)


def evaluate_local_bases(
    bases: Sequence[BSpline], rows: DoubleWord, derivative: int = 0
) -> list[LocalBasis]:
    """Return the nonzero functions of each basis at its column of `(J, N)` rows."""
    return [
        evaluate_local_basis(basis.offsets, basis.degree, rows[index] - basis.origin, derivative)
        for index, basis in enumerate(bases)
    ]


def compute_design_matrix(bases: Sequence[BSpline], rows: DoubleWord, derivative: int = 0) -> Array:
    """Return the functions of all the bases at `(J, N)` rows, as `(functions, N)`."""
    return densify_design(evaluate_local_bases(bases, rows, derivative), get_basis_sizes(bases))


def evaluate_curve(
    bases: Sequence[BSpline], rows: DoubleWord, coefficients: Array, derivative: int = 0
) -> Array:
    """Return `coefficients @ compute_design_matrix(...)` without forming the matrix."""
    local_bases = evaluate_local_bases(bases, rows, derivative)
    return multiply_design(local_bases, get_basis_sizes(bases), coefficients)


@functools.partial(jax.jit, static_argnames="derivative")
def _compute_basis_matrix(basis: BSpline, column: DoubleWord, derivative: int) -> Array:
    return compute_design_matrix((basis,), column[None], derivative).T


@jax.jit
def _compute_penalty(basis: BSpline) -> Array:
    factor = compute_roughness_factor(basis.offsets, basis.degree)
    return jnp.matmul(factor.T, factor, precision="highest")


@functools.partial(jax.jit, static_argnames="derivative")
def _evaluate_curves(curve: Curve, column: DoubleWord, derivative: int) -> Array:
    bases = (lax.stop_gradient(curve.basis),)

    def evaluate(coefficients: Array) -> Array:
        return evaluate_curve(bases, column[None], coefficients, derivative)

    return jnp.vectorize(evaluate, signature="(m)->(n)")(curve.coefficients.T).T
