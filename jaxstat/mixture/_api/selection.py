"""`select`: the choice of the number of components and the covariance type."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Literal, cast

import jax
import numpy as np
from jax import Array

from jaxstat._core.execution import make_executor
from jaxstat._core.pytree import pytree, replace, static
from jaxstat._core.table import Table, TableMixin
from jaxstat._core.tracing import is_concrete
from jaxstat._core.types import ArrayLike, DataLike, HostOrDeviceArray
from jaxstat._core.validation.arguments import (
    check_option,
    require_key,
    validate_integer,
    warn_convergence,
)
from jaxstat._core.validation.input_schema import attach_schema
from jaxstat.mixture._api.default_prior import MAX_COMPONENTS
from jaxstat.mixture._api.evidence_comparison import compare_evidences, compute_probabilities
from jaxstat.mixture._api.prior import Prior
from jaxstat.mixture._data.column_statistics import build_dataset
from jaxstat.mixture._data.validation import ValidatedInput, validate_input
from jaxstat.mixture._em.result import Fit, warn_about_fit
from jaxstat.mixture._gaussian.covariance_structures import (
    COVARIANCE_TYPES,
    CovarianceType,
    check_covariance,
)
from jaxstat.mixture._gaussian.distribution import GaussianMixture
from jaxstat.mixture._selection.evidence import Evidence
from jaxstat.mixture._selection.grid_search import (
    Candidate,
    CandidateResult,
    find_best_candidate,
    search_grid,
)

type Criterion = Literal["bic", "icl", "evidence"]


@pytree
class Selection(TableMixin):
    """Every candidate's fit and score. The dicts are keyed by `(num_components, covariance)`."""

    fits: dict[Candidate, Fit[GaussianMixture]]
    scores: Mapping[Candidate, HostOrDeviceArray] | Mapping[Candidate, Evidence]
    """BIC or ICL, of which lower is better; or each `Evidence`."""
    priors: dict[str, Prior]
    """For each covariance type, the prior of its evidences."""
    averaged_density: GaussianMixture | None
    chosen: Candidate = static()
    criterion: Criterion = static()

    @property
    def best(self) -> Fit[GaussianMixture]:
        """The chosen candidate's maximum-likelihood fit."""
        return self.fits[self.chosen]

    @property
    def posterior(self) -> dict[int, float]:
        """The probability of each number of components, under a uniform prior on the candidates.

        Raises:
            ValueError: if the criterion is not "evidence".
        """
        probabilities = compute_probabilities(self._get_evidences())
        sizes = np.array([size for size, _ in self.scores])
        return {size: float(probabilities[sizes == size].sum()) for size in sizes.tolist()}

    @property
    def density(self) -> GaussianMixture:
        """The posterior predictive density averaged over the candidates, from about 4,000 draws.

        Raises:
            ValueError: if the criterion is not "evidence".
        """
        self._get_evidences()
        return cast(GaussianMixture, self.averaged_density)

    @property
    def table(self) -> Table:
        """One row per candidate."""
        fits = jax.device_get(list(self.fits.values()))
        columns: dict[str, ArrayLike] = {
            "num_components": [size for size, _ in self.fits],
            "covariance": [covariance for _, covariance in self.fits],
            "log_likelihood": [fit.log_likelihood for fit in fits],
            "bic": [fit.bic for fit in fits],
        }
        if self.criterion == "icl":
            columns["icl"] = list(self.scores.values())
        columns["converged"] = [fit.converged for fit in fits]
        columns["collapsed"] = [fit.collapsed.any() for fit in fits]
        if self.criterion == "evidence":
            evidences = self._get_evidences()
            columns["log_evidence"] = [e.double_word_value.to_numpy() for e in evidences]
            columns["standard_error"] = [evidence.standard_error for evidence in evidences]
            columns["probability"] = compute_probabilities(evidences)
            columns["evidence_converged"] = [evidence.converged for evidence in evidences]
        arrays = {name: np.asarray(values) for name, values in columns.items()}
        formats = {name: ".2f" if array.dtype.kind == "f" else "" for name, array in arrays.items()}
        row_names = tuple(
            f"{size} {covariance}" + (" (best)" if (size, covariance) == self.chosen else "")
            for size, covariance in self.fits
        )
        return Table(row_names, arrays, formats | {"probability": ".3f"})

    def _is_unbatched(self) -> bool:
        return not self.best.bic.ndim

    def _get_caption(self) -> str:
        caption = f"Selection by {self.criterion}"
        if all(jax.device_get([fit.converged for fit in self.fits.values()])):
            return caption
        return f"{caption}. Where converged is False, log_likelihood is only a lower bound."

    def __repr__(self) -> str:
        if not isinstance(self.best.bic, HostOrDeviceArray) or not is_concrete(self):
            return "Selection(...)"
        table = self.table
        # The row names already show the first two columns.
        columns = dict(list(table.columns.items())[2:])
        return f"{self._get_caption()}\n{dataclasses.replace(table, columns=columns)!r}"

    def _get_evidences(self) -> list[Evidence]:
        if self.criterion != "evidence":
            raise ValueError(
                'posterior and density require select(..., criterion="evidence"); got '
                f"{self.criterion!r}."
            )
        return cast(list[Evidence], list(self.scores.values()))


@require_key
def select(
    key: Array,
    x: DataLike,
    *,
    num_components: int | Iterable[int] | None = None,
    covariance: CovarianceType | Iterable[CovarianceType] | None = None,
    criterion: Criterion = "bic",
    prior: Prior | None = None,
    sample_weight: ArrayLike | None = None,
    missing: bool | None = None,
    thorough: bool = False,
    memory_budget: float | None = None,
) -> Selection:
    """Fit every number of components with every covariance type, and choose among them.

    Args:
        key: the random key for the starts, or for the chains that estimate the evidence.
        x: the data, `(N, D)`, or `(N,)` for one column.
        num_components: the values to try; by default 1 to 9.
        covariance: one type or several; by default all four, or "full" for the evidence.
        criterion: "bic", "icl" (which prefers well-separated clusters) or "evidence".
        prior: for the evidence; by default `Prior.from_data` at the size with the best BIC.
        sample_weight: a frequency weight per row.
        missing: whether NaN marks missing values, as it does by default.
        thorough: whether to fit every candidate to convergence on large data. Otherwise those that
            cannot be the best have only a lower bound on the log-likelihood, and `converged` false.
        memory_budget: the bytes of workspace for one batch of starts or chains.

    Returns:
        The fits and scores of all candidates, and the chosen one.

    Raises:
        ValueError: if an argument is invalid, or under `jit` or `vmap`.
    """
    validated_input = validate_input(x, sample_weight, missing)
    validated_input.check_observed_columns()
    if not is_concrete(key, validated_input.rows, validated_input.weights):
        raise ValueError("select determines array shapes, so it cannot run under jit or vmap.")
    check_option("criterion", criterion, ("bic", "icl", "evidence"))
    if prior is not None and criterion != "evidence":
        raise ValueError(f'prior requires criterion="evidence"; got {criterion!r}.')
    if covariance is None:
        covariance = "full" if criterion == "evidence" else COVARIANCE_TYPES
    candidates = _validate_candidates(validated_input, num_components, covariance)
    executor = make_executor(key, validated_input.rows, memory_budget=memory_budget)
    dataset = build_dataset(validated_input)
    if dataset.total_weight <= 1 < dataset.num_rows:
        raise ValueError("sample_weight is a frequency here, so it must not be scaled to sum to 1.")

    if criterion == "evidence":
        comparison = compare_evidences(
            key, validated_input, dataset, candidates, prior, executor, thorough=thorough
        )
        selection = Selection(
            fits=_get_fits(comparison.results, x),
            scores=comparison.evidences,
            priors=comparison.priors,
            averaged_density=attach_schema(comparison.averaged_density, x),
            chosen=candidates[compute_probabilities(comparison.evidences.values()).argmax()],
            criterion=criterion,
        )
    else:
        results = search_grid(
            key, dataset, candidates, executor, use_entropy=criterion == "icl", thorough=thorough
        )
        selection = Selection(
            fits=_get_fits(results, x),
            scores={c: result.padded_fit.bic + 2 * result.entropy for c, result in results.items()},
            priors={},
            averaged_density=None,
            chosen=find_best_candidate(results),
            criterion=criterion,
        )
        warn_about_fit(selection.best)
    _warn_if_at_boundary(selection.chosen[0], candidates[0][0], candidates[-1][0])
    return selection


def _validate_candidates(
    validated_input: ValidatedInput,
    num_components: int | Iterable[int] | None,
    covariance: str | Iterable[str],
) -> list[Candidate]:
    """Return the sorted grid of sizes and covariance types."""
    if num_components is None:
        num_components = range(1, validated_input.count_distinct_rows(MAX_COMPONENTS) + 1)
    sizes = {
        validate_integer("num_components", size)
        for size in _validate_list("num_components", num_components)
    }
    covariance_types: list[str] = _validate_list("covariance", covariance)
    for name in covariance_types:
        check_covariance(name)
    validated_input.check_distinct_rows(max(sizes))
    return sorted({(size, str(name)) for size in sizes for name in covariance_types})


def _validate_list[T](name: str, values: T | Iterable[T]) -> list[T]:
    """Return one value or a nonempty iterable of values as a list."""
    is_scalar = isinstance(values, str) or getattr(values, "ndim", 1) == 0
    items = list(values) if isinstance(values, Iterable) and not is_scalar else [cast(T, values)]
    if not items:
        raise ValueError(f"{name} is empty; it must contain at least one value.")
    return items


def _get_fits(
    results: dict[Candidate, CandidateResult], x: DataLike
) -> dict[Candidate, Fit[GaussianMixture]]:
    fits = {candidate: result.get_fit() for candidate, result in results.items()}
    return {c: replace(fit, model=attach_schema(fit.model, x)) for c, fit in fits.items()}


def _warn_if_at_boundary(best_size: int, min_size: int, max_size: int) -> None:
    if min_size < max_size and best_size in (min_size, max_size) and best_size > 1:
        warn_convergence(
            f"The best num_components, {best_size}, is at the boundary of the range that was "
            f"tried: also try {'more' if best_size == max_size else 'fewer'}."
        )
