"""The tags and fields with which the types of `conjugate` are saved."""

from jaxstat._core.serialization.schema import RecordType
from jaxstat.conjugate._dirichlet_categorical import BetaBernoulli, DirichletCategorical
from jaxstat.conjugate._least_squares import RegressionStatistics
from jaxstat.conjugate._linear_regression import LinearRegression
from jaxstat.conjugate._normal_inverse_wishart import NormalInverseWishart
from jaxstat.conjugate._normal_inverse_wishart_update import WhiteningTransform

RECORD_TYPES = (
    RecordType("conjugate.dirichlet_categorical", DirichletCategorical, ("concentration",)),
    RecordType("conjugate.beta_bernoulli", BetaBernoulli, ("a", "b")),
    RecordType(
        "conjugate.regression_statistics",
        RegressionStatistics,
        (
            "count",
            "gram",
            "residual_cross_product",
            "residual_sum_of_squares",
            "reference_coefficients",
        ),
    ),
    RecordType(
        "conjugate.whitening_transform",
        WhiteningTransform,
        ("locations", "cholesky_factors", "whitening"),
    ),
    RecordType(
        "conjugate.normal_inverse_wishart",
        NormalInverseWishart,
        ("mean_precision", "dof", "location", "scale_cholesky"),
    ),
    RecordType(
        "conjugate.linear_regression",
        LinearRegression,
        ("dof", "upper", "projected_target", "noise_scale", "checksum"),
    ),
)
