"""Columns that are constant or linear in earlier ones, which the samplers exclude.

A component's sampled variance in such a column would shrink as it gained rows, which would move all
the rows into one component. So the chains sample the other columns, and results restore these with
one small variance for all components, as in `fit`.
"""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxstat._core.numerics import linalg
from jaxstat._core.numerics.double_word import DoubleWord
from jaxstat._core.pytree import pytree, replace, static
from jaxstat._core.tracing import get_float_dtype, is_concrete, to_device
from jaxstat.conjugate._normal_inverse_wishart import NormalParameters
from jaxstat.mixture._data.column_statistics import build_dataset
from jaxstat.mixture._data.dataset import Dataset
from jaxstat.mixture._data.validation import ValidatedInput, validate_input
from jaxstat.mixture._gaussian.conditioning import triangularize
from jaxstat.mixture._gaussian.covariance_structures import get_structure, is_dense
from jaxstat.mixture._gaussian.distribution import GaussianMixture, construct_mixture

# The linear relations are fitted to about this many rows of each slice, and checked on all.
SAMPLE_ROWS = 1024
# A restored column's standard deviation is at least this multiple of its rounding error.
ROUNDING_MARGIN = 8


@pytree
class Redundancy:
    """Every column as an affine function of the retained ones."""

    origin: DoubleWord
    """`(D,)`: a point that satisfies the relations."""
    slopes: Array
    """`(D, R)`. A column depends only on earlier ones, so restored factors are lower triangular."""
    ridge_std: Array
    """`(D,)`: a redundant column's standard deviation given the others; 0 if it is retained."""
    retained: tuple[int, ...] = static()
    covariance: str = static()

    @property
    def indices(self) -> np.ndarray:
        return np.array(self.retained)

    @jax.jit
    def restore_model(self, model: GaussianMixture) -> GaussianMixture:
        """Return mixtures over all the columns, from mixtures over the retained ones."""
        factors = self._restore_factors(model.cholesky_factors, is_dense(model.covariance))
        locations = self._restore_points(model.locations)
        return construct_mixture(model.log_weights, locations, factors, model.covariance)

    @jax.jit
    def select_retained(self, model: GaussianMixture) -> GaussianMixture:
        """The exact inverse of `restore_model`."""
        factors = model.cholesky_factors[..., self.indices, :]
        factors = factors[..., self.indices] if is_dense(model.covariance) else factors
        locations = model.locations[..., self.indices]
        return construct_mixture(model.log_weights, locations, factors, model.covariance)

    @jax.jit
    def marginalize_model(self, model: GaussianMixture) -> GaussianMixture:
        """Return the marginal distribution of the retained columns under any mixtures."""
        factors = self._marginalize_factors(model.cholesky_factors)
        locations = model.locations[..., self.indices]
        return construct_mixture(model.log_weights, locations, factors, model.covariance)

    @jax.jit
    def restore_prior[Prior: NormalParameters](self, prior: Prior) -> Prior:
        """Return a prior over all the columns whose marginal is `prior`."""
        return replace(
            prior,
            location=self._restore_points(prior.location),
            dof=prior.dof + self._count_extra_dof(),
            scale_cholesky=self._restore_factors(prior.scale_cholesky, True),
        )

    @jax.jit
    def marginalize_prior[Prior: NormalParameters](self, prior: Prior) -> Prior:
        """Return the prior that `prior` implies for the retained columns."""
        return replace(
            prior,
            location=prior.location[self.indices],
            dof=prior.dof - self._count_extra_dof(),
            scale_cholesky=self._marginalize_factors(prior.scale_cholesky),
        )

    def restore_rows(self, rows: np.ndarray) -> np.ndarray:
        """Return `(N, D)` host rows from `(N, R)`. NaN propagates to dependent columns."""
        origin, slopes = self.origin.to_numpy(), np.asarray(self.slopes, float)
        restored = origin + np.nan_to_num(rows - origin[self.indices]) @ slopes.T
        restored[np.isnan(rows) @ (slopes != 0).T] = np.nan
        restored[:, self.indices] = rows
        return restored

    def _count_extra_dof(self) -> int:
        """An inverse-Wishart's marginal has one degree of freedom fewer for each column removed."""
        return (len(self.ridge_std) - len(self.retained)) * is_dense(self.covariance)

    def _restore_points(self, points: DoubleWord) -> DoubleWord:
        origin = self.origin[(None,) * (points.high.ndim - 1)]
        offsets = points - origin[..., self.indices]
        restored = origin + jnp.einsum("dr,...r->...d", self.slopes, offsets, precision="highest")
        return jax.tree.map(
            lambda leaf, retained: leaf.at[..., self.indices].set(retained),
            restored,
            points.with_low_part(),
        )

    def _restore_factors(self, factors: Array, has_correlations: bool) -> Array:
        ridge = jnp.diag(self.ridge_std) if has_correlations else self.ridge_std[:, None]
        ridge = jnp.broadcast_to(ridge, (*factors.shape[:-2], *ridge.shape))
        if not has_correlations:
            return ridge.at[..., self.indices, :].set(factors)
        columns = jnp.einsum("dr,...rc->...dc", self.slopes, factors, precision="highest")
        return ridge.at[..., self.indices].set(columns)

    def _marginalize_factors(self, factors: Array) -> Array:
        rows = factors if factors.shape[-2] == 1 else factors[..., self.indices, :]
        if linalg.is_diagonal(factors):
            return rows
        lower = jax.vmap(triangularize)(rows.reshape(-1, *rows.shape[-2:]))
        return lower.reshape(*rows.shape[:-1], -1)


def build_retained_dataset(
    validated: ValidatedInput, covariance: str, prior: NormalParameters | None
) -> tuple[Dataset, Redundancy | None]:
    """Build the dataset of the sampled columns. Concrete rows stay concrete under `jit`."""
    is_static = (
        is_concrete(validated.rows, validated.weights, validated.labels)
        and not validated.partitioner.is_partitioned
    )
    with jax.core.eval_context() if is_static else contextlib.nullcontext():
        dataset = build_dataset(validated)
        if (redundancy := find_redundancy(validated, dataset, covariance, prior)) is None:
            return dataset, None
        return drop_redundant_columns(validated, redundancy), redundancy


def drop_redundant_columns(validated: ValidatedInput, redundancy: Redundancy) -> Dataset:
    """Build the dataset of the retained columns."""
    retained = validate_input(
        np.asarray(validated.rows)[:, redundancy.indices],
        sample_weight=validated.weights,
        labels=validated.labels,
        num_components=validated.num_labels,
        executor=validated.executor,
    )
    return build_dataset(retained)


def find_redundancy(
    validated: ValidatedInput,
    dataset: Dataset,
    covariance: str,
    prior: NormalParameters | None = None,
) -> Redundancy | None:
    """Return the relations of the redundant columns, or None if all the columns are to be sampled.

    A column is retained if the user's `prior` gives it an independent variance.
    """
    if get_structure(covariance).is_isotropic or not is_concrete(dataset.is_dependent, prior):
        return None
    is_redundant = np.array(get_structure(covariance).find_redundant_columns(dataset))
    is_constant = np.asarray(dataset.is_constant)
    if not is_redundant.any() or is_constant.all() or has_too_few_rows(dataset, covariance):
        return None
    origin, slopes = dataset.median.to_numpy(), np.zeros((dataset.dim, dataset.dim))
    ridge, scales = np.array(dataset.ridge_std, float), np.asarray(dataset.max_abs_deviation, float)
    errors = np.finfo(get_float_dtype()).eps * scales + dataset.input_epsilon * np.abs(origin)
    if prior is not None:
        is_redundant &= np.asarray(_is_singular(prior, dataset.ridge_std))
    if (dependent := np.flatnonzero(is_redundant & ~is_constant)).size:
        offsets = np.where(is_constant, 0, _sample_complete_rows(validated, ~is_constant) - origin)
        origin, offsets = origin + offsets.mean(0), offsets - offsets.mean(0)
    for column in dependent:
        preceding_columns = np.flatnonzero(~(is_redundant | is_constant)[:column])
        solution = np.linalg.lstsq(
            offsets[:, preceding_columns] / scales[preceding_columns], offsets[:, column]
        )[0]
        slopes[column, preceding_columns] = solution / scales[preceding_columns]
        ridge[column] = max(ridge[column], ROUNDING_MARGIN * np.abs(slopes[column]) @ errors)
        is_redundant[column] = _is_relation_satisfied(
            validated, column, origin, slopes, ridge[column]
        )
    if not is_redundant.any():
        return None
    retained = np.flatnonzero(~is_redundant)
    return Redundancy(
        DoubleWord.split(origin).with_low_part(),
        to_device(np.where(is_redundant[:, None], slopes, np.eye(dataset.dim))[:, retained]),
        to_device(ridge * is_redundant),
        tuple(retained.tolist()),
        covariance,
    )


def has_too_few_rows(dataset: Dataset, covariance: str) -> bool:
    """Return whether the columns are linearly dependent only because the rows are too few."""
    num_varying = int((~np.asarray(dataset.is_constant)).sum())
    return is_dense(covariance) and dataset.num_rows <= num_varying


def reject_traced_redundancy(dataset: Dataset, covariance: str, prior: NormalParameters) -> Dataset:
    """Mark a traced dataset invalid if it has a column to exclude: its shape cannot change."""
    if is_concrete(dataset.is_dependent, prior):
        return dataset
    is_redundant = get_structure(covariance).find_redundant_columns(dataset)
    is_singular = is_redundant & _is_singular(prior, dataset.ridge_std)
    return replace(dataset, is_finite=dataset.is_finite & ~is_singular.any())


@jax.jit
def _is_singular(prior: NormalParameters, ridge: Array) -> Array:
    """Return whether `prior` gives each column at most a ridge, given the earlier columns."""
    return linalg.diagonal(prior.scale_cholesky) <= 2 * ridge * jnp.sqrt(prior.dof)


def _sample_complete_rows(validated: ValidatedInput, is_needed: np.ndarray) -> np.ndarray:
    slices = (rows[~np.isnan(rows[:, is_needed]).any(1)] for rows in validated.iterate_used_rows())
    sample = np.concatenate(
        [rows[:: 1 + len(rows) // SAMPLE_ROWS].astype(float) for rows in slices]
    )
    return np.concatenate(validated.partitioner.all_gather(sample))


def _is_relation_satisfied(
    validated: ValidatedInput,
    column: np.integer,
    origin: np.ndarray,
    slopes: np.ndarray,
    tolerance: np.floating,
) -> bool:
    """Test all rows, since `Dataset.is_dependent` is estimated from a sample."""
    predictors = np.flatnonzero(slopes[column])

    def has_violation(rows: np.ndarray) -> bool:
        expected = (
            origin[column] + (rows[:, predictors] - origin[predictors]) @ slopes[column, predictors]
        )
        return bool((np.abs(rows[:, column] - expected) > tolerance).any())

    return not any(
        validated.partitioner.all_gather(any(map(has_violation, validated.iterate_used_rows())))
    )
