"""The roughness penalty on a knot vector, whose null space is the linear functions."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from jaxstat._core.tracing import is_concrete

# The largest ratio of the penalty's length scales in adjacent knot intervals.
MAX_SPACING_RATIO = 1.5


def check_roughness_defined(knots: Array, degree: int) -> None:
    """Raise `ValueError` if the basis has under 3 functions or is discontinuous."""
    if len(knots) - degree - 1 < 3:
        raise ValueError("The roughness prior needs at least 3 basis functions.")
    if is_concrete(knots):
        max_repeats = max(degree, 1)
        interior = np.asarray(knots)[1:-1] if degree else np.asarray(knots)
        if (interior[max_repeats:] == interior[:-max_repeats]).any():
            raise ValueError(
                f"An interior knot occurs more than {max_repeats} times, which makes the curve "
                "discontinuous and its roughness undefined. Remove the repeats, or use "
                'prior="identity".'
            )


def compute_greville_abscissae(
    knots: Float[Array, " knots"], degree: int
) -> Float[Array, " functions"]:
    """Return the coefficients of a linear function, scaled to run from 0 to 1."""
    num_basis = len(knots) - degree - 1
    shifts = range(1, degree + 1) if degree else (0, 1)
    abscissae = jnp.stack([knots[shift : shift + num_basis] for shift in shifts]).mean(0)
    return (abscissae - abscissae[0]) / (abscissae[-1] - abscissae[0])


def compute_roughness_factor(
    knots: Float[Array, " knots"], degree: int
) -> Float[Array, "differences functions"]:
    """Return second divided differences at the Greville abscissae, in units of the knot spacing.

    The penalty approximates ∫ h(x)³ f''(x)² dx for the local spacing h, so the curve's flexibility
    follows the density of the knots. h changes gradually, so a wide gap is penalized little.
    """
    num_basis = len(knots) - degree - 1
    gaps = knots[degree + 1 : -1] - knots[1:num_basis] if degree else knots[2:] - knots[:-2]
    gaps /= gaps.mean()
    distances = np.abs(np.subtract.outer(np.arange(num_basis - 1), np.arange(num_basis - 1)))
    max_ratios = (MAX_SPACING_RATIO ** np.minimum(distances, 64)).astype(gaps.dtype)
    bounded_gaps = (max_ratios * gaps[None]).min(1)
    spans, spacings = ((widths[1:] + widths[:-1]) / 2 for widths in (gaps, bounded_gaps))
    # The lower bound keeps the prior variance across a gap within the range of float32.
    weights = spacings * jnp.maximum(jnp.sqrt(spacings / spans), 0.01)
    slopes = jnp.diff(jnp.eye(num_basis), axis=0) / gaps[:, None]
    return jnp.diff(slopes, axis=0) * weights[:, None]


def compute_roughness_variance(num_basis: int) -> float:
    """Return the mean prior variance of a coefficient on uniform knots, excluding the null space.

    It is the trace of the second-difference penalty's pseudo-inverse over `num_basis`. Uneven knots
    use the same value, since coefficients in a gap do not affect the curve at the data.
    """
    return (num_basis**2 - 4) * (num_basis**2 + 5) / (420 * num_basis)
