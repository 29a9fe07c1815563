"""Frozen dataclasses that are pytrees, and operations on whole trees."""

import dataclasses
import functools
import hashlib
import inspect
import types
from collections.abc import Hashable, Iterable
from typing import ClassVar, Self, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree import static as static
from jaxtyping import PyTree

from jaxstat._core.tracing import get_float_dtype, is_concrete, is_key
from jaxstat._core.types import HostOrDeviceArray

SCHEMA_DEFAULTS = {"names": None, "requires_float64": False}
DIGEST_CHUNK_BYTES = 2**24


class InputSchemaMixin:
    """A model that records its input, in static attributes that `input_schema` sets and reads."""

    # Without annotations, so that they are not dataclass fields.
    names = None  # type: tuple[str | int, ...] | None
    requires_float64 = False

    def _get_input_scales(self) -> tuple[np.ndarray, np.ndarray]:
        """Locations `(..., D)` in the input, and the distances on which the model varies there."""
        raise NotImplementedError


def construct_unchecked[T](cls: type[T], **fields: object) -> T:
    """Return an instance of `cls` with the attributes `fields`, without calling `__init__`."""
    instance = object.__new__(cls)
    vars(instance).update(fields)
    return instance


def replace[T](instance: T, **changes: object) -> T:
    """Return a copy of `instance` with `changes`. Unlike `dataclasses.replace`, skip `__init__`."""
    if unknown := changes.keys() - vars(instance).keys() - SCHEMA_DEFAULTS.keys():
        raise TypeError(f"{type(instance).__name__} has no fields {sorted(unknown)}.")
    return construct_unchecked(type(instance), **(vars(instance) | changes))


@dataclass_transform(frozen_default=True, field_specifiers=(static, dataclasses.field))
def pytree[T](cls: type[T]) -> type[T]:
    """Make `cls` a frozen dataclass and a pytree. A custom `__init__` or `__repr__` is kept.

    `jax.tree_util.register_dataclass` would call `__init__` to unflatten, and both validation and
    run-time shape checks reject the placeholder leaves that JAX's transformations use.
    """
    has_custom_init = "__init__" in vars(cls)
    if has_custom_init:
        _declare_init_arguments(cls)
    has_default_repr = cls.__repr__ is object.__repr__
    dataclasses.dataclass(frozen=True, eq=False, init=not has_custom_init, repr=has_default_repr)(
        cls
    )
    fields = dataclasses.fields(cls)  # type: ignore[arg-type]
    static_names = [field.name for field in fields if field.metadata.get("static")]
    child_names = [field.name for field in fields if field.name not in static_names]
    static_names += SCHEMA_DEFAULTS if issubclass(cls, InputSchemaMixin) else ()
    keys, all_names = list(map(jax.tree_util.GetAttrKey, child_names)), static_names + child_names

    def flatten(instance: T) -> tuple[list[object], tuple[Hashable, ...]]:
        attributes = vars(instance)
        static_values = tuple([getattr(instance, name) for name in static_names])
        return [attributes[name] for name in child_names], static_values

    def flatten_with_keys(instance: T) -> tuple[list[tuple[object, object]], tuple[Hashable, ...]]:
        children, static_values = flatten(instance)
        return list(zip(keys, children, strict=True)), static_values

    def unflatten(static_values: tuple[Hashable, ...], children: Iterable[object]) -> T:
        instance = object.__new__(cls)
        vars(instance).update(zip(all_names, (*static_values, *children), strict=True))
        return instance

    jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)
    return cls


def _declare_init_arguments(cls: type) -> None:
    """Separate a custom `__init__`'s arguments from the fields, for `dataclasses.replace`."""
    arguments = list(inspect.signature(cls.__init__).parameters)[1:]  # type: ignore[misc]
    annotations = inspect.get_annotations(cls)
    for name in annotations.keys() - arguments:
        setattr(cls, name, (static if name in vars(cls) else dataclasses.field)(init=False))
    # An argument that is a field of a base class stays a field.
    inherited = getattr(cls, "__dataclass_fields__", {})
    init_only = {name: dataclasses.InitVar for name in arguments if name not in inherited}
    cls.__annotations__ = init_only | annotations


def format_repr(instance: object, *names: str) -> str:
    """Return a one-line `repr` of the attributes `names`, or a placeholder if they are traced."""
    leaves = jax.tree.leaves(instance)
    if not all(isinstance(leaf, HostOrDeviceArray) for leaf in leaves) or not is_concrete(leaves):
        return f"{type(instance).__name__}(...)"
    with np.printoptions(precision=4, threshold=16, edgeitems=2):
        values = [np.array2string(np.asarray(getattr(instance, name))) for name in names]
    pairs = (f"{name}={' '.join(text.split())}" for name, text in zip(names, values, strict=True))
    return f"{type(instance).__name__}({', '.join(pairs)})"


@jax.tree_util.register_pytree_with_keys_class
class PyTreeNamespace(types.SimpleNamespace):
    """A namespace whose attributes are the children of a pytree."""

    def tree_flatten_with_keys(self) -> tuple[list[tuple[object, object]], tuple[str, ...]]:
        pairs = [(jax.tree_util.GetAttrKey(name), value) for name, value in vars(self).items()]
        return list(pairs), tuple(vars(self))

    @classmethod
    def tree_unflatten(cls, names: tuple[str, ...], values: Iterable[object]) -> Self:
        return cls(**dict(zip(names, values, strict=True)))


def extract_public_fields(tree: PyTree) -> PyTree:
    """Replace each library model in `tree` by a namespace of its `_public_fields`."""

    def is_library_model(node: object) -> bool:
        return dataclasses.is_dataclass(node) and type(node).__module__.startswith("jaxstat.")

    def extract(node: object) -> object:
        if not is_library_model(node):
            return node
        if not hasattr(node, "_public_fields"):
            raise ValueError(
                f"The function returned a {type(node).__name__}, which is not a model. "
                "Return the fields that you need."
            )
        fields = {name: getattr(node, name) for name in node._public_fields}
        return PyTreeNamespace(**{name: extract_public_fields(v) for name, v in fields.items()})

    return jax.tree.map(extract, tree, is_leaf=is_library_model)


class AdditiveStatistics:
    """A base class that gives sufficient statistics `+`, `sum` and a scalar `*`."""

    _additive_fields: ClassVar[tuple[str, ...]]
    """The fields that are sums over rows."""
    __array_ufunc__ = None  # A NumPy scalar on the left defers to __rmul__.

    def _get_signature(self) -> object:
        """Return a description of the shapes and options, which must be equal for an addition."""
        raise NotImplementedError

    def _add(self, other: Self) -> Self:
        raise NotImplementedError

    def __add__(self, other: Self | int) -> Self:
        if isinstance(other, int):
            return self if other == 0 else NotImplemented
        if type(other) is not type(self):
            return NotImplemented
        if (first := self._get_signature()) != (second := other._get_signature()):
            raise ValueError(f"Statistics of {first} and {second} cannot be added.")
        return self._add(other)

    def __mul__(self, factor: float | HostOrDeviceArray) -> Self:
        if isinstance(factor, AdditiveStatistics) or jnp.ndim(factor) != 0:
            raise ValueError("Statistics can be multiplied by a single number only.")
        scaled = {name: factor * getattr(self, name) for name in self._additive_fields}
        return replace(self, **scaled)

    __radd__ = __add__
    __rmul__ = __mul__


def cast_to_working_precision[T](tree: T) -> T:
    """Cast the floats of a tree that was made under the other setting of `jax_enable_x64`."""
    target_dtype = get_float_dtype()
    source_dtype = np.float32 if target_dtype == np.float64 else np.float64
    return jax.tree.map(
        lambda leaf: leaf.astype(target_dtype) if leaf.dtype == source_dtype else leaf, tree
    )


def tree_index[T](tree: T, index: object) -> T:
    """Return `leaf[index]` for every leaf."""
    return jax.tree.map(lambda leaf: leaf[index], tree)


def tree_unflatten_like[T](template: T, source: object) -> T:
    """Return the leaves of `source` in the structure of `template`."""
    return jax.tree.unflatten(jax.tree.structure(template), jax.tree.leaves(source))


def tree_where[T](condition: jax.Array, if_true: T, if_false: T) -> T:
    """Apply `jnp.where` to every leaf, with `condition` on the leading axes."""

    def select_leaf(true_leaf: jax.Array, false_leaf: jax.Array) -> jax.Array:
        trailing_axes = range(condition.ndim, max(jnp.ndim(true_leaf), jnp.ndim(false_leaf)))
        return jnp.where(jnp.expand_dims(condition, tuple(trailing_axes)), true_leaf, false_leaf)

    return jax.tree.map(select_leaf, if_true, if_false)


def tree_concatenate[T](first: T, second: T, axis: int = 0) -> T:
    """Concatenate two trees leaf by leaf."""
    return jax.tree.map(lambda *leaves: jnp.concatenate(leaves, axis), first, second)


def tree_zeros_like[T](tree: T, *batch_shape: int) -> T:
    """Return zeros like a tree of arrays or shapes, with the leading axes `batch_shape`."""
    return jax.tree.map(lambda leaf: jnp.zeros_like(leaf, shape=batch_shape + leaf.shape), tree)


def allocate_zeros[T](shapes: T) -> T:
    """Return `tree_zeros_like(shapes)` from one compiled program, for eager callers."""
    leaves, structure = jax.tree.flatten(shapes)
    signature = tuple((leaf.shape, leaf.dtype) for leaf in leaves)
    return jax.tree.unflatten(structure, _allocate_zeros(signature))


@functools.partial(jax.jit, static_argnums=0)
def _allocate_zeros(signature: tuple[tuple[tuple[int, ...], np.dtype], ...]) -> list[jax.Array]:
    return [jnp.zeros(shape, dtype) for shape, dtype in signature]


def count_bytes(tree: object) -> int:
    """Return the total size of a tree of arrays or shapes."""
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def compute_digest(tree: object) -> str:
    """Return the SHA-256 of a tree's arrays and of the `repr` of its other leaves."""
    digest = hashlib.sha256()
    for leaf in jax.tree.leaves(tree, lambda node: node is None):
        if isinstance(leaf, HostOrDeviceArray):
            array = np.asarray(jax.random.key_data(leaf) if is_key(leaf) else leaf)
            digest.update(f"{array.shape}{array.dtype}".encode())
            num_chunks = 1 + array.nbytes // DIGEST_CHUNK_BYTES
            for chunk in np.array_split(np.atleast_1d(array), num_chunks):
                digest.update(chunk.tobytes())
        else:
            digest.update(repr(leaf).encode())
    return digest.hexdigest()
