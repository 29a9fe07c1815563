"""Encode responses and labels as the `(K, N)` targets that learners fit, and decode predictions."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxstat._core.data.origin import compute_origin_and_range, estimate_median_and_iqr
from jaxstat._core.execution.memory import check_device_memory
from jaxstat._core.numerics.double_word import DoubleWord
from jaxstat._core.pytree import tree_where, tree_zeros_like
from jaxstat._core.tracing import get_float_dtype, is_concrete
from jaxstat._core.types import DataLike, HostOrDeviceArray
from jaxstat._core.validation.arrays import check_values, fill_unused_rows, validate_data
from jaxstat._core.validation.labels import encode_labels

# Targets are centered only if their median exceeds this many interquartile ranges.
MIN_CENTERING_OFFSET = 16


@dataclasses.dataclass(frozen=True)
class TargetEncoding:
    """The meaning of a model's K outputs: responses, or class probabilities."""

    labels: tuple[object, ...] | None
    """None for regression."""
    dtype: str
    """The NumPy type of the labels."""
    num_outputs: int
    is_single_response: bool
    """Whether y was `(N,)`."""

    def __eq__(self, other: object) -> bool:
        # Equal labels can be distinct, such as one instant in two time zones, and `jit` would
        # return those of its first call.
        is_equal = isinstance(other, TargetEncoding) and vars(self) == vars(other)
        return is_equal and (self.dtype != "|O" or repr(self) == repr(other))

    @property
    def classes(self) -> np.ndarray:
        """The labels, in sorted order."""
        self.check_has_classes()
        return np.array(self.labels, self.dtype)

    def check_has_classes(self) -> None:
        """Raise `ValueError` for a regression."""
        if self.labels is None:
            raise ValueError("This is a regression, which has no classes or probabilities.")

    def decode_labels(self, class_indices: Array) -> HostOrDeviceArray:
        """Return the labels at `class_indices`, on the device if JAX can represent them."""
        classes = self.classes
        if classes.dtype.kind in "biuf":
            downcast = classes.astype(jax.dtypes.canonicalize_dtype(classes.dtype))
            if (downcast == classes).all():
                return _take_labels(downcast, class_indices)
        if not is_concrete(class_indices):
            raise ValueError(
                f"JAX cannot represent labels such as {classes[0]}: use predict_proba."
            )
        return classes[np.asarray(class_indices)]

    def decode_responses(
        self, values: DoubleWord, target_scale: HostOrDeviceArray
    ) -> HostOrDeviceArray:
        """Return `(..., K, N)` values in the shape of y, in float64 if the scale requires it."""
        array = values.export(target_scale.reshape((1,) * (values.high.ndim - 2) + (-1, 1)))
        return array[..., 0, :] if self.is_single_response else array.swapaxes(-1, -2)

    def encode(
        self, y: DataLike, num_rows: int, weights: HostOrDeviceArray | None = None
    ) -> DoubleWord:
        """Encode new targets. An unknown label has no class, so it is always misclassified."""
        targets, encoding = encode_targets(y, num_rows, weights, self.labels is not None)
        if self.labels is not None and encoding.labels is not None and np.size(y) == num_rows:
            if not set(self.labels) & set(encoding.labels):
                raise ValueError(f"y has none of the classes {self.labels!r:.80}.")
            indices = {label: index for index, label in enumerate(encoding.labels)}
            class_indices = np.array([indices.get(label, len(indices)) for label in self.labels])
            return DoubleWord(_take_or_zero(targets.high, class_indices), None)
        if encoding.num_outputs != self.num_outputs:
            raise ValueError(
                f"y has shape {np.shape(y)}, but the fit has {self.num_outputs} outputs."
            )
        return targets


@jax.jit
def _take_labels(classes: Array, indices: Array) -> Array:
    return classes[indices]


@jax.jit
def _take_or_zero(values: Array, indices: Array) -> Array:
    return values.at[indices].get(mode="fill", fill_value=0)


def encode_targets(
    y: DataLike, num_rows: int, weights: HostOrDeviceArray | None, classifies: bool
) -> tuple[DoubleWord, TargetEncoding]:
    """Validate `y`, and return it as `(K, N)` targets. Labels become one-hot."""
    shape = np.shape(y)
    if shape[:1] != (num_rows,):
        raise ValueError(f"x has {num_rows} rows, but y has shape {shape}.")
    if classifies and shape[1:] in ((), (1,)):
        return _encode_one_hot(y, num_rows, weights)
    values = validate_data(y, weights, "y")[0]
    num_outputs, labels = values.shape[1], None
    if classifies:
        row_sums = fill_unused_rows((values * (values > 0)).sum(1), weights, 1)
        requirement = "1 for class probabilities; alternatively, pass one label per row"
        check_values("The row sum of y", row_sums, lambda sums: abs(sums - 1) < 1e-3, requirement)
        labels = tuple(range(num_outputs))
    return DoubleWord.split(values.T), TargetEncoding(labels, "int32", num_outputs, len(shape) == 1)


def _encode_one_hot(
    y: DataLike, num_rows: int, weights: HostOrDeviceArray | None
) -> tuple[DoubleWord, TargetEncoding]:
    if not is_concrete(y):
        raise ValueError(
            "Traced labels do not determine the number of classes: pass y as jax.nn.one_hot(y, K), "
            "or close over it."
        )
    is_used = None if weights is None or not is_concrete(weights) else np.asarray(weights) > 0
    classes, class_indices = encode_labels("y", y, is_used)
    num_classes = len(classes)
    if classes.dtype.kind == "f" and (classes % 1).any() and num_classes > max(num_rows / 2, 10):
        raise ValueError(f"y has {num_classes} distinct non-integer values: use a regressor.")
    required_bytes = 4 * num_classes * num_rows * get_float_dtype().itemsize
    check_device_memory(
        required_bytes, f"{num_classes:,} classes of {num_rows:,} rows", "Use a regressor."
    )
    one_hot = (class_indices == np.c_[:num_classes]).astype(get_float_dtype())
    encoding = TargetEncoding(tuple(classes.tolist()), classes.dtype.str, num_classes, True)
    return DoubleWord.split(one_hot), encoding


class CenteredTargets(NamedTuple):
    """`(K, N)` targets in the working precision, relative to a `(K,)` origin."""

    values: Array
    origin: DoubleWord
    scale: Array
    """`(K,)`: the maximum absolute deviation from one used row."""


def center_targets(
    targets: DoubleWord, weights: Array | None, is_shift_equivariant: bool
) -> CenteredTargets:
    """Subtract an origin from `targets`. It is zero unless the learner `is_shift_equivariant`.

    The origin is a median of the used rows, so neither an outlier nor a held-out row moves it. It
    is also zero if the targets are near zero already, so that they are not rounded again.
    """
    targets, _, scale = compute_origin_and_range(targets, weights)
    median, iqr = estimate_median_and_iqr(targets, weights)
    is_centered = is_shift_equivariant & (jnp.abs(median.high) > MIN_CENTERING_OFFSET * iqr)
    origin = tree_where(is_centered, median, tree_zeros_like(median))
    return CenteredTargets(targets - origin[:, None], origin, scale)
