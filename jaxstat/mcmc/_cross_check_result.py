"""`CrossCheck`: the comparison of a sampler with NUTS."""

import math

import numpy as np

from jaxstat._core.pytree import pytree, static
from jaxstat._core.table import Table, TableMixin, choose_number_formats
from jaxstat.mcmc._rank_test import TEST_POWER


@pytree
class CrossCheck(TableMixin):
    """How two samplers compare on each quantity. Print it, or read `agrees`."""

    means: np.ndarray
    """`(2, quantity)`: of the draws, then of NUTS."""
    standard_deviations: np.ndarray
    """`(2, quantity)`: of the draws, then of NUTS."""
    scores: np.ndarray
    """`(2, quantity)`: the differences in location and in spread, in Monte Carlo errors."""
    limit: float
    """The critical value of a score, corrected for the number of comparisons."""
    detectable_shift: float
    """The shift of any one quantity, in posterior standard deviations, that has 90% power."""
    num_divergent: int
    names: tuple[str, ...] = static()
    inconclusive_reason: str = static()
    """Why the comparison is inconclusive, or empty."""
    discrepancy: str = static()
    """Which chains are outlying, or empty."""
    note: str = static()

    @property
    def agrees(self) -> bool:
        """Whether the comparison is conclusive, with no outlying chain and no significant score."""
        is_within_limit = bool(np.all(np.abs(self.scores) <= self.limit))
        return is_within_limit and not (self.inconclusive_reason or self.discrepancy)

    @property
    def table(self) -> Table:
        """One row per quantity."""
        (mean, nuts_mean), (std, nuts_std) = self.means, self.standard_deviations
        estimates = {"mean": mean, "nuts_mean": nuts_mean, "sd": std, "nuts_sd": nuts_std}
        scores = dict(zip(("location_z", "spread_z"), self.scores, strict=True))
        formats = {name: choose_number_formats(values, std) for name, values in estimates.items()}
        return Table(self.names, estimates | scores, formats | dict.fromkeys(scores, "+.1f"))

    def __repr__(self) -> str:
        return "\n".join([str(self.table), *self._list_conclusions()])

    def _is_unbatched(self) -> bool:
        return True

    def _get_caption(self) -> str:
        return " ".join(self._list_conclusions())

    def _list_conclusions(self) -> list[str]:
        magnitudes = np.abs(self.scores)
        worst_name = self.names[magnitudes.max(0).argmax()]
        outcome = f"The draws {'agree' if self.agrees else 'DISAGREE'} with NUTS."
        power = (
            f"The check detects a shift of {self.detectable_shift:.2g} posterior standard "
            f"deviations with {TEST_POWER:.0%} power."
        )
        lines = [
            f"{self.inconclusive_reason or outcome} The largest of {magnitudes.size} differences "
            f"is {magnitudes.max():.1f} Monte Carlo errors ({worst_name}), and the critical value "
            f"is {self.limit:.1f}.",
            self.discrepancy,
            power if math.isfinite(self.detectable_shift) else "",
            f"NUTS diverged on {self.num_divergent} draws." if self.num_divergent else "",
            self.note,
        ]
        return [line for line in lines if line]
