"""Calls of users' functions on traced arrays, and cache keys for the programs that use them."""

import collections
import dataclasses
import functools
import inspect
import pickle
import re
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import NoReturn

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, subjaxprs
from jaxtyping import PyTree

from jaxstat._core.user_code.programs import (
    call_with_copied_constants,
    get_code_key,
    get_program_key,
    get_stateless_key,
    trace_program,
)

TRACER_ERRORS = (
    jax.errors.ConcretizationTypeError,
    jax.errors.NonConcreteBooleanIndexError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)


@dataclasses.dataclass(frozen=True)
class MissingCallable:
    """A placeholder for user code in a value that was loaded without it."""

    name: str
    qualified_name: str

    def __call__(self, *arguments: object) -> NoReturn:
        raise ValueError(
            f"The value calls {self.qualified_name}, which files do not store: load the file with "
            f"code={{{self.name!r}: {self.qualified_name}}}."
        )


@dataclasses.dataclass(eq=False)
class _CacheKey:
    """Shared by all code that traces to one program."""

    current: PyTree
    """The code that most recently did so. Earlier code may have changed since."""
    primitive_counts: collections.Counter[str] = dataclasses.field(
        default_factory=collections.Counter
    )


_cache_keys: weakref.WeakValueDictionary[Hashable, _CacheKey] = weakref.WeakValueDictionary()


class StaticValue:
    """A user's function or object as a static argument, which pickles even if it is a closure.

    It compares by the identity of the code, so pass `jit` only one from `make_static_value`.
    """

    def __init__(self, value: PyTree, key: _CacheKey | None = None) -> None:
        self.value = value
        self.key = key or _CacheKey(value)
        self.identity: Hashable = key or get_code_key(value)

    @property
    def current(self) -> PyTree:
        """The code to trace under `jit`, whose cache may return an earlier, equal `StaticValue`."""
        return self.key.current

    @property
    def primitive_counts(self) -> collections.Counter[str]:
        """The number of equations of each primitive in the traced program."""
        return self.key.primitive_counts

    def __call__(self, *arguments: object) -> PyTree:
        return call_with_copied_constants(self.current, *arguments)

    def __hash__(self) -> int:
        return hash(self.identity)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, StaticValue) and self.identity == other.identity

    def __reduce__(self) -> tuple:
        import cloudpickle

        return _unpickle, (cloudpickle.dumps(self.value),)


def _unpickle(data: bytes) -> StaticValue:
    return StaticValue(pickle.loads(data))


def make_static_value(
    value: PyTree, *arguments: object, probe: Callable | None = None, is_stored: bool = False
) -> StaticValue:
    """Key a user's code on what it computes now, so that `jit` recompiles only if that changes.

    Args:
        value: a function, or an object whose methods `probe` calls.
        arguments: pytrees of arrays or shapes to trace with.
        probe: the function to trace; by default `value`.
        is_stored: whether a result retains the code. `jit` returns the static fields of its first
            equal call, so the code and its closure must then be identical too.
    """
    if jax.config.jax_disable_jit:
        return StaticValue(value, _CacheKey(value))
    # Tracing takes milliseconds, which a function that reads no state needs only once.
    needs_trace = probe is not None or is_stored or _has_custom_node(arguments)
    stateless_key = None if needs_trace else get_stateless_key(value)
    if stateless_key is None:
        key = _trace_cache_key(value, probe or value, arguments, is_stored)
    else:
        leaves, structure = jax.tree.flatten(arguments)
        signature = stateless_key, structure, *map(jax.typeof, leaves), jax.enable_x64.value
        memo = _get_memo(signature)
        if not memo:
            memo.append(_trace_cache_key(value, value, arguments, is_stored))
        key = memo[0]
    key.current = value
    return StaticValue(value, key)


def _has_custom_node(tree: object) -> bool:
    """Whether a pytree has a node of a registered class, whose methods may read any state."""
    nodes = jax.tree.leaves(tree, lambda node: type(node) not in (tuple, list, dict, type(None)))
    return not jax.tree_util.all_leaves(nodes)


def _trace_cache_key(
    value: object, probe: Callable, arguments: tuple[object, ...], is_stored: bool
) -> _CacheKey:
    program = trace_program(probe, *arguments)
    program_key, has_callback = get_program_key(program)
    # A compiled program retains its callbacks, which read their closures at run time.
    code_key = get_code_key(value) if is_stored or has_callback else None
    if (key := _cache_keys.get((program_key, code_key))) is None:
        counts = collections.Counter(
            equation.primitive.name for equation in iterate_equations(program.jaxpr.jaxpr)
        )
        key = _cache_keys[program_key, code_key] = _CacheKey(value, counts)
    return key


@functools.lru_cache(maxsize=1024)
def _get_memo(signature: Hashable) -> list[_CacheKey]:
    return []


def iterate_equations(program: Jaxpr) -> Iterator[JaxprEqn]:
    """Yield the equations of `program` and of the jaxprs nested in it."""
    yield from program.eqns
    for subprogram in subjaxprs(program):
        yield from iterate_equations(subprogram)


def compute_fingerprint(function: Callable, *arguments: object) -> tuple[str, list]:
    """Return the text of the jaxpr of `function`, and the constants that the text omits."""
    with jax.set_mesh(None):
        program = jax.make_jaxpr(function)(*arguments)
    constants = list(program.consts)
    for equation in iterate_equations(program.jaxpr):
        constants += [
            np.asarray(value.val) for value in equation.invars if isinstance(value, Literal)
        ]
        for option in jax.tree.leaves(equation.params):
            constants += getattr(option, "consts", [])
    arrays = [
        constant if isinstance(constant, jax.Array) else np.asarray(constant)
        for constant in constants
    ]
    return re.sub("0x[0-9a-f]+", "", str(program)), arrays


def call_user_function(name: str, function: Callable, *arguments: object) -> PyTree:
    """Call `function` on traced arrays, and raise a `ValueError` that explains if it cannot be."""
    try:
        return function(*arguments)
    except TRACER_ERRORS as error:
        raise ValueError(
            f"JAX cannot trace the {name}: it reads the values of an array, as NumPy, SciPy, "
            "pandas, float(), an if or a boolean mask do. Write it with jax.numpy and jnp.where, "
            "or call other code through jax.pure_callback(..., vmap_method='sequential')."
        ) from error


def accepts_arguments(function: Callable, num_arguments: int) -> bool:
    """Whether `function` can be called with `num_arguments` positional arguments."""
    try:
        inspect.signature(function).bind(*[None] * num_arguments)
    except TypeError:
        return False
    except ValueError:  # Some built-in functions have no signature.
        pass
    return True
