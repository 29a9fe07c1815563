"""The result of `spline.fit`."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxstat._core.numerics import linalg
from jaxstat._core.pytree import format_repr, pytree, static
from jaxstat._core.table import Table, TableMixin, list_element_names, preserve_precision
from jaxstat._core.types import HostOrDeviceArray
from jaxstat.spline._basis import BSpline
from jaxstat.spline._curve_distribution import CurveDistribution
from jaxstat.spline._diagnostics import FitDiagnostics
from jaxstat.spline._predictions import Predictions


@pytree
class Fit(Predictions, TableMixin):
    """The Gaussian posterior of the curve, at a fixed or estimated τ and noise variance.

    With several responses, every attribute has a last axis for them.
    """

    bases: tuple[BSpline, ...]
    distribution: CurveDistribution
    diagnostics: FitDiagnostics
    flat_directions: Array
    """`FlatPrior.directions`, by which `average` checks that evidences are comparable."""
    row_noise_stds: HostOrDeviceArray | None
    """`(Y, N)`, if the noise variance was specified per row."""
    checksum: Array | None
    """`compute_checksum` of y and its weights; None in a file of format 1."""
    is_single_response: bool = static()
    has_noise_variance: bool = static()
    _public_fields = "coefficients", "tau", "noise_variance", "edf", "log_evidence", "converged"

    @property
    def tau(self) -> HostOrDeviceArray:
        """The prior's scale; `(J,)` for an additive model."""
        taus = linalg.export_variances(self.diagnostics.sqrt_taus)
        return self._move_responses_last(taus[..., 0] if len(self.bases) == 1 else taus)

    @property
    def noise_variance(self) -> HostOrDeviceArray:
        """A scalar, or `(N,)` if it was specified per row."""
        noise_stds = self.row_noise_stds
        if noise_stds is None:
            noise_stds = self.distribution.scale * self.distribution.noise_std[..., 0]
        return self._move_responses_last(linalg.export_variances(noise_stds))

    @property
    def edf(self) -> Array:
        """The effective degrees of freedom: the trace of the smoother matrix."""
        return self._move_responses_last(self.diagnostics.edf)

    @property
    def log_evidence(self) -> Array:
        """The log marginal likelihood. Compare it only between models with the same flat part."""
        return self._move_responses_last(self.diagnostics.log_evidence)

    @property
    def converged(self) -> Array:
        """Whether the posterior is proper, the search converged and a default basis suffices."""
        diagnostics = self.diagnostics
        is_proper = diagnostics.is_identified & jnp.isfinite(diagnostics.log_evidence)
        return self._move_responses_last(diagnostics.converged & is_proper)

    @property
    @preserve_precision
    def table(self) -> Table:
        """One row per response."""
        tau_names = list_element_names("tau", (len(self.bases),) if len(self.bases) > 1 else ())
        tau_names = [f"tau[{name}]" for name in self.names] if self.names else tau_names
        taus = np.asarray(linalg.export_variances(self.diagnostics.sqrt_taus))
        columns = dict(zip(tau_names, taus.T, strict=False))
        noise_names = ["noise_variance"] if self.row_noise_stds is None else []
        for name in ("edf", *noise_names, "log_evidence", "converged"):
            columns[name] = np.ravel(getattr(self, name))
        shape = () if self.is_single_response else self.diagnostics.edf.shape[-1:]
        return self._make_table(list_element_names("y", shape), columns)

    def _is_unbatched(self) -> bool:
        return self.diagnostics.edf.ndim == 1

    def _get_caption(self) -> str:
        return "Spline fit"

    def __repr__(self) -> str:
        return format_repr(self, "edf", "tau", "noise_variance", "log_evidence", "converged")
