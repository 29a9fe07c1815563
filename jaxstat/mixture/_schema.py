"""The tags and fields with which the types of `mixture` are saved."""

from jaxstat._core.serialization.schema import RecordType, get_platform
from jaxstat.mixture._api.posterior import Posterior
from jaxstat.mixture._api.prior import Prior
from jaxstat.mixture._api.selection import Selection
from jaxstat.mixture._data.dataset import Dataset
from jaxstat.mixture._em.result import Fit
from jaxstat.mixture._gaussian.conjugate import Conditional
from jaxstat.mixture._gaussian.coordinates import Unconstrained
from jaxstat.mixture._gaussian.distribution import GaussianMixture
from jaxstat.mixture._gaussian.redundancy import Redundancy
from jaxstat.mixture._gaussian.statistics import Statistics
from jaxstat.mixture._gibbs.target import PosteriorTarget
from jaxstat.mixture._gibbs.transition import GibbsState, GibbsTransition
from jaxstat.mixture._model.constraints import FixedParameters
from jaxstat.mixture._selection.evidence import Evidence

RECORD_TYPES = (
    RecordType(
        "mixture.gaussian_mixture",
        GaussianMixture,
        ("log_weights", "locations", "cholesky_factors", "covariance"),
    ),
    RecordType(
        "mixture.statistics",
        Statistics,
        ("counts", "first_moment", "second_moment", "transform", "covariance"),
    ),
    RecordType(
        "mixture.conditional",
        Conditional,
        (
            "concentration",
            "locations",
            "mean_precision",
            "dof",
            "scale_cholesky",
            "mode_counts",
            "mode_dof",
            "covariance",
        ),
    ),
    RecordType(
        "mixture.dataset",
        Dataset,
        (
            "source",
            "total_weight",
            "effective_num_rows",
            "median",
            "iqr",
            "max_abs_deviation",
            "grid_step",
            "min_std",
            "ridge_std",
            "is_constant",
            "is_dependent",
            "is_finite",
            "has_integer_weights",
            "labeled_components",
            "max_missing_per_row",
            "input_epsilon",
        ),
        derived={"platform": get_platform},
    ),
    RecordType("mixture.fixed_parameters", FixedParameters, ("model", "names")),
    RecordType(
        "mixture.prior",
        Prior,
        ("mean_precision", "dof", "location", "scale_cholesky", "concentration"),
    ),
    RecordType(
        "mixture.fit",
        Fit,
        (
            "model",
            "log_likelihood",
            "bic",
            "num_steps",
            "converged",
            "collapsed",
            "padded_trace",
            "checksum",
        ),
    ),
    RecordType(
        "mixture.redundancy",
        Redundancy,
        ("origin", "slopes", "ridge_std", "retained", "covariance"),
    ),
    RecordType(
        "mixture.posterior_target",
        PosteriorTarget,
        ("dataset", "prior", "broadcast_prior", "num_warmup", "fixed", "redundancy"),
    ),
    RecordType(
        "mixture.posterior",
        Posterior,
        ("draws", "convergence", "online_moments", "sampler_state", "plan", "num_occupied"),
    ),
    RecordType(
        "mixture.gibbs_state",
        GibbsState,
        ("models", "num_occupied", "proposal_pool", "mode_change_excess"),
    ),
    RecordType("mixture.gibbs_transition", GibbsTransition, ("num_chains",)),
    RecordType(
        "mixture.evidence",
        Evidence,
        ("double_word_value", "standard_error", "converged", "checksum"),
    ),
    RecordType(
        "mixture.selection",
        Selection,
        ("fits", "scores", "priors", "averaged_density", "chosen", "criterion"),
    ),
    RecordType(
        "mixture.unconstrained",
        Unconstrained,
        ("logits", "offsets", "log_cholesky_factors", "start"),
    ),
)
