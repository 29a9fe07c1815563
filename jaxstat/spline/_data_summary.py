"""What a spline needs to know about partitioned rows before its pass over them."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxstat._core.data.checksum import compute_checksum
from jaxstat._core.data.origin import estimate_median_and_iqr
from jaxstat._core.data.partitioned import PartitionedRows
from jaxstat._core.execution import RowPartition, RowSource
from jaxstat._core.numerics.double_word import DoubleWord
from jaxstat._core.pytree import pytree, replace, tree_where
from jaxstat.spline._statistics import PILOT_ROWS


@pytree
class DataSummary:
    """A summary of a row source whose tables are x and y, and whose metadata is the noise level."""

    x_extremes: DoubleWord
    """`(J, 3)`: a typical value, the minimum and the maximum of each column."""
    y_extremes: DoubleWord
    x_sample: DoubleWord
    """A systematic subsample, with probabilities proportional to the weights."""
    y_sample: DoubleWord
    total_weight: Array
    x_means: Array
    """Relative to the first column of `x_extremes`."""
    mean_noise_stds: Array | None
    """The geometric mean over the rows, if the noise variance is specified per row."""
    checksum: Array | None
    """`compute_checksum` of y and its weights; None in a file of format 1."""


def mask_partition(
    partition: RowPartition, replacements: tuple[DoubleWord, DoubleWord]
) -> list[DoubleWord]:
    """Return x and y with each row of weight zero replaced by the first row of `replacements`."""
    tables = []
    for table, replacement in zip(partition.tables, replacements, strict=True):
        replacement = replace(replacement, low=None) if table.low is None else replacement
        tables.append(tree_where(partition.get_used_mask()[None], table, replacement[:, :1]))
    return tables


def run_on_source[Result](
    source: PartitionedRows | None, function: Callable[..., Result], argument: object
) -> Result:
    """Return the jitted `function` of `argument`, run on the devices that hold `source`."""
    if source is None:
        return function(argument)
    return source.mesh.fetch(source.mesh.run(function, argument))


@jax.jit
def summarize_data(source: RowSource) -> DataSummary:
    """Return the summary of `source`."""
    get_weights = (lambda rows: lax.stop_gradient(rows.weights)) if source.is_weighted else None
    sample_size = PILOT_ROWS if source.is_weighted else min(PILOT_ROWS, source.num_rows)
    x_sample, y_sample = source.sample(
        lambda partition: lax.stop_gradient(partition.tables), get_weights, sample_size
    )
    # Offsets from an outlier in x would lose the precision of the opposite bound.
    origins = estimate_median_and_iqr(x_sample, None)[0][:, None], y_sample[:, :1]

    def compute_offsets(partition: RowPartition) -> list[Array]:
        tables = mask_partition(partition, origins)
        return [table - origin for table, origin in zip(tables, origins, strict=True)]

    def compute_max_distances(partition: RowPartition) -> list[Array]:
        return [
            jnp.stack([-offsets.min(1), offsets.max(1)], 1).clip(0)
            for offsets in compute_offsets(partition)
        ]

    def compute_sums(partition: RowPartition) -> dict[str, DoubleWord]:
        weights = partition.weights
        sums = {
            "weight": weights.sum(),
            "x": (weights[None] * compute_offsets(partition)[0]).sum(1),
            "checksum": compute_checksum(partition.tables[1].high, weights),
        }
        if partition.metadata is not None:
            sums["log_noise_std"] = (weights[None] * jnp.log(partition.metadata)).sum(1)
        return {name: DoubleWord(value, None) for name, value in sums.items()}

    x_extremes, y_extremes = (
        origin + jnp.pad(distances * jnp.array([[-1, 1]]), ((0, 0), (1, 0)))
        for origin, distances in zip(origins, source.max(compute_max_distances), strict=True)
    )
    sums = {name: value.rounded() for name, value in source.sum(compute_sums).items()}
    log_noise_stds, total_weight = sums.get("log_noise_std"), sums["weight"]
    return DataSummary(
        x_extremes=x_extremes,
        y_extremes=y_extremes,
        x_sample=x_sample,
        y_sample=y_sample,
        total_weight=total_weight,
        x_means=sums["x"] / total_weight,
        mean_noise_stds=None if log_noise_stds is None else jnp.exp(log_noise_stds / total_weight),
        checksum=sums["checksum"],
    )
