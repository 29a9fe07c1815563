"""The options and the validated data that `fit`, `gibbs` and `numpyro_model` share."""

import dataclasses
from collections.abc import Sequence

import jax
from jax import Array

from jaxstat._core.data.partitioned import PartitionedRows
from jaxstat._core.numerics.double_word import DoubleWord
from jaxstat._core.pytree import pytree, replace, static
from jaxstat._core.types import ArrayLike, DataLike, HostOrDeviceArray
from jaxstat.spline._basis import BSpline
from jaxstat.spline._data_summary import DataSummary
from jaxstat.spline._knots import make_default_bases
from jaxstat.spline._prior import PenaltyStructure, PriorLike, drop_terms, validate_prior


@dataclasses.dataclass(frozen=True, eq=False)
class SplineOptions:
    """The model's arguments, as `spline.fit` documents them."""

    num_basis: int | Sequence[int] | None = None
    basis: BSpline | Sequence[BSpline] | None = None
    prior: PriorLike = "roughness"
    tau: ArrayLike | None = None
    noise_variance: DataLike | None = None

    @property
    def is_growable(self) -> bool:
        """Whether the basis size is free. A `tau` or a matrix `prior` refers to one size."""
        priors = self.prior if isinstance(self.prior, list | tuple) else [self.prior]
        is_named = all(isinstance(prior, str) for prior in priors)
        return is_named and self.num_basis is None and self.basis is None and self.tau is None


@pytree
class SplineProblem:
    """Validated data and options. Variances are stored as square roots, to avoid overflow."""

    rows: DoubleWord
    """`(J, N)`."""
    responses: DoubleWord
    """`(Y, N)`."""
    weights: Array | None
    bases: tuple[BSpline, ...]
    penalty: PenaltyStructure
    sqrt_taus: HostOrDeviceArray | None
    """`(J,)`, or None to estimate them."""
    noise_stds: HostOrDeviceArray | None
    """`(Y, 1)`; or per row, `(1, N)` or `(Y, N)`; or None to estimate them."""
    source: PartitionedRows | None
    """The rows, if they are sharded or streamed."""
    summary: DataSummary | None
    """Of `source`. `rows` and `responses` are then its three rows of extremes."""
    platform: str = static()
    is_single_response: bool = static()
    """Whether y was `(N,)`."""

    @property
    def num_rows(self) -> int:
        """The number of rows, including those of weight zero."""
        return self.rows.high.shape[1] if self.source is None else self.source.num_rows

    @property
    def has_row_noise(self) -> bool:
        """Whether the noise variance is specified per row."""
        return self.noise_stds is not None and self.noise_stds.shape[1] > 1

    def gather_rows(self) -> "SplineProblem":
        """Return the problem with all its rows on the default device."""
        if self.source is None:
            return self
        partition = self.source.concatenate()
        rows, responses = jax.device_put(partition.tables)
        return replace(
            self,
            rows=rows,
            responses=responses,
            weights=partition.weights,
            noise_stds=self.noise_stds if partition.metadata is None else partition.metadata,
            source=None,
            summary=None,
        )

    def resize_bases(self, sizes: tuple[int, ...], prior: PriorLike) -> "SplineProblem":
        """Return the problem on default bases of other `sizes`. Dropped terms stay dropped."""
        sample = None if self.summary is None else self.summary.x_sample
        bases, is_varying = make_default_bases(self.rows, self.weights, sample, sizes)
        penalty = validate_prior(prior, bases)
        if not is_varying.all():
            penalty = drop_terms(penalty, ~is_varying)
        return replace(self, bases=bases, penalty=penalty)
