"""The types of `conjugate` in format 1, and their migration to the current schema."""

import jax
import numpy as np

from jaxstat._core.serialization.migrate_v1 import Migration
from jaxstat._core.serialization.schema import Fields


def _migrate_regression(fields: dict) -> Fields:
    """Format 1 has no checksum of the responses, which NaN marks as unknown."""
    noise_scale = fields["noise_scale"].high
    checksum = np.full((*noise_scale.shape, 3), np.nan, noise_scale.dtype)
    return fields | {"checksum": jax.device_put(checksum)}


MIGRATIONS = {
    "conjugate.DirichletCategorical": Migration("conjugate.dirichlet_categorical"),
    "conjugate.BetaBernoulli": Migration("conjugate.beta_bernoulli"),
    "conjugate.RegressionStatistics": Migration(
        "conjugate.regression_statistics",
        {
            "slope": "residual_cross_product",
            "misfit": "residual_sum_of_squares",
            "about": "reference_coefficients",
        },
    ),
    "conjugate.Frame": Migration(
        "conjugate.whitening_transform", {"centres": "locations", "factors": "cholesky_factors"}
    ),
    "conjugate.NormalInverseWishart": Migration(
        "conjugate.normal_inverse_wishart", {"centre": "location", "root": "scale_cholesky"}
    ),
    "conjugate.LinearRegression": Migration(
        "conjugate.linear_regression",
        {"projected": "projected_target", "noise_root": "noise_scale"},
        _migrate_regression,
    ),
}
