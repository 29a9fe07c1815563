"""Tracing a function, and comparing the resulting programs by content."""

import dataclasses
import functools
import hashlib
import inspect
import opcode
import weakref
from collections.abc import Callable, Hashable, Sequence
from types import CellType, CodeType, FunctionType

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, Var
from jax.tree_util import PyTreeDef

from jaxstat._core.tracing import is_concrete, is_key

LIBRARIES = {"jax", "jaxstat"}
STATEFUL_BUILTINS = {"__import__", "eval", "exec", "globals", "input", "open"}


@dataclasses.dataclass(frozen=True)
class Program:
    """What a function computes from arguments of given shapes."""

    jaxpr: ClosedJaxpr
    output_structure: PyTreeDef
    static_outputs: dict[int, object]
    """The output leaves that are not JAX arrays, by index."""


def trace_program(function: Callable, *arguments: object) -> Program:
    """Trace `function` now, through a new closure, which JAX's trace cache does not know."""
    outputs: list[tuple[PyTreeDef, dict[int, object]]] = []

    def compute_arrays(*arguments: object) -> list[jax.Array]:
        leaves, structure = jax.tree.flatten(function(*arguments))
        static = {i: leaf for i, leaf in enumerate(leaves) if not isinstance(leaf, jax.Array)}
        outputs.append((structure, static))
        return [leaf for leaf in leaves if isinstance(leaf, jax.Array)]

    jaxpr = jax.make_jaxpr(compute_arrays)(*arguments)
    return Program(jaxpr, *outputs[0])


def call_with_copied_constants[T](function: Callable[..., T], *arguments: object) -> T:
    """`function(*arguments)`, such that an enclosing `jit` retains no NumPy array that it reads.

    JAX aliases a float32 array, and reuses its conversion of a float64 array while a cached
    jaxpr retains it. An in-place update would corrupt the cache, or be invisible to later traces.
    """
    if jax.config.jax_disable_jit:
        return function(*arguments)

    def copy(value: object) -> object:
        return value.copy() if isinstance(value, np.ndarray) else value

    def copy_literals(atoms: Sequence[Var | Literal]) -> list[Var | Literal]:
        return [Literal(copy(a.val), a.aval) if isinstance(a, Literal) else a for a in atoms]

    program = trace_program(function, *arguments)
    jaxpr, static = program.jaxpr.jaxpr, program.static_outputs
    equations = [equation.replace(invars=copy_literals(equation.invars)) for equation in jaxpr.eqns]
    jaxpr = jaxpr.replace(eqns=equations, outvars=copy_literals(jaxpr.outvars))
    constants = [copy(constant) for constant in program.jaxpr.consts]
    arrays = iter(jax.core.eval_jaxpr(jaxpr, constants, *jax.tree.leaves(arguments)))
    indices = range(program.output_structure.num_leaves)
    leaves = [copy(static[i]) if i in static else next(arrays) for i in indices]
    return jax.tree.unflatten(program.output_structure, leaves)


class Identity:
    """Compares any object by identity, and keeps it alive so that its `id` is not reused."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and self.value is other.value


def get_code_key(value: object) -> Hashable:
    """A key that is equal for code that behaves equally now and after any change of state."""
    if isinstance(value, FunctionType):
        defaults = *(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()
        state = value.__globals__, *defaults, *(value.__closure__ or ())
        return value.__code__, *map(Identity, state)
    is_frozen = getattr(getattr(value, "__dataclass_params__", None), "frozen", False)
    is_immutable = is_frozen or isinstance(value, tuple) or inspect.ismethod(value)
    return (type(value), value) if is_immutable and _is_hashable(value) else Identity(value)


def get_stateless_key(function: object) -> Hashable | None:
    """A key for a function that can read only its arguments and `LIBRARIES`; None for any other."""
    if getattr(jnp, str(getattr(function, "__name__", "")), None) is function:
        return Identity(function)
    if not isinstance(function, FunctionType) or function.__closure__ or function.__kwdefaults__:
        return None
    is_top_level = function.__qualname__ == function.__code__.co_name
    if is_top_level and _is_library(function.__globals__.get("__name__", "")):
        return Identity(function)
    names, defaults = _get_names(function.__code__), function.__defaults__ or ()
    if names is None or not all(isinstance(value, int | str | None) for value in defaults):
        return None
    modules = tuple(function.__globals__[name] for name in names if name in function.__globals__)
    is_stateless = all(
        inspect.ismodule(module) and _is_library(module.__name__) for module in modules
    )
    return (function.__code__, repr(defaults), modules) if is_stateless else None


def _is_library(module_name: str) -> bool:
    return module_name.partition(".")[0] in LIBRARIES


@functools.lru_cache(maxsize=1024)
def _get_names(code: CodeType) -> tuple[str, ...] | None:
    """The global and attribute names in `code`, or None if it can reach state by other means."""
    nested = [_get_names(item) for item in code.co_consts if isinstance(item, CodeType)]
    has_import = opcode.opmap["IMPORT_NAME"] in code.co_code[::2]
    if has_import or None in nested or not STATEFUL_BUILTINS.isdisjoint(code.co_names):
        return None
    return code.co_names + tuple(name for names in nested for name in names or ())


def get_program_key(program: Program) -> tuple[Hashable, bool]:
    """A key that is equal for equal programs, and whether the program has a host callback."""
    encoder = _KeyEncoder()
    key = encoder.encode((program.jaxpr, program.output_structure, program.static_outputs))
    return key, encoder.num_callbacks > 0


# JAX returns the same jaxpr object for each call of a jitted function, however large.
_jaxpr_keys: weakref.WeakKeyDictionary[Jaxpr, Hashable] = weakref.WeakKeyDictionary()
_array_keys: dict[int, Hashable] = {}


class _KeyEncoder:
    """Encodes jaxprs, their parameters and their constants as hashable values."""

    def __init__(self) -> None:
        self.num_callbacks = 0
        self.visited: set[int] = set()

    def encode(self, value: object) -> Hashable:
        if isinstance(value, Jaxpr | ClosedJaxpr):
            return self._encode_jaxpr(value)
        if isinstance(value, jax.Array):
            return _get_device_array_key(value)
        if isinstance(value, np.ndarray | np.generic | float | complex):
            return _get_host_array_key(np.asarray(value))
        if isinstance(value, tuple):
            return type(value), *map(self.encode, value)
        if isinstance(value, dict | FunctionType) and id(value) in self.visited:
            return None  # A reference cycle.
        if isinstance(value, dict):
            return self._encode_members(value, *value.items())
        if isinstance(value, FunctionType):
            cells = [_get_cell_contents(cell) for cell in value.__closure__ or ()]
            parts = Identity(value.__globals__), value.__defaults__, value.__kwdefaults__, *cells
            return self._encode_members(value, value.__code__, *parts)
        if isinstance(value, functools.partial):
            return self.encode((value.func, value.args, value.keywords))
        return (type(value), value) if _is_hashable(value) else Identity(value)

    def _encode_members(self, container: object, *members: object) -> Hashable:
        self.visited.add(id(container))
        key = self.encode(members)
        self.visited.remove(id(container))
        return key

    def _encode_jaxpr(self, program: Jaxpr | ClosedJaxpr) -> Hashable:
        if (key := _jaxpr_keys.get(program)) is not None:
            return key
        num_callbacks, jaxpr = self.num_callbacks, getattr(program, "jaxpr", program)
        indices: dict[Var, int] = {}

        def encode_atoms(atoms: Sequence[Var | Literal]) -> tuple:
            return tuple(
                (atom.aval, self.encode(atom.val))
                if isinstance(atom, Literal)
                else (atom.aval, indices.setdefault(atom, len(indices)))
                for atom in atoms
            )

        parts = [encode_atoms([*jaxpr.constvars, *jaxpr.invars])]
        for equation in jaxpr.eqns:
            parameters = tuple(self._encode_parameter(*item) for item in equation.params.items())
            atoms = encode_atoms(equation.invars), encode_atoms(equation.outvars)
            parts.append((equation.primitive, parameters, *atoms))
        constants = self.encode(tuple(getattr(program, "consts", ())))
        # Unlike a tuple, a frozenset caches its hash.
        key = frozenset([(*parts, encode_atoms(jaxpr.outvars), constants)])
        if self.num_callbacks == num_callbacks:
            _jaxpr_keys[program] = key
        return key

    def _encode_parameter(self, name: str, value: object) -> Hashable:
        if name == "callback":
            self.num_callbacks += 1
            return self.encode(getattr(value, "callback_func", value))
        # Any other function is a transformation rule, for which each trace has a new wrapper.
        if not isinstance(value, Jaxpr | ClosedJaxpr) and hasattr(value, "debug_info"):
            return name, value.debug_info.func_src_info
        if callable(value) and inspect.isfunction(rule := inspect.unwrap(value)):
            return name, rule.__code__
        return name, self.encode(value)


def _get_device_array_key(array: jax.Array) -> Hashable:
    if not is_concrete(array):
        return object()  # A closed-over tracer is valid for one call only.
    if not array.is_fully_addressable:
        return Identity(array)
    if id(array) not in _array_keys:
        with jax.ensure_compile_time_eval():
            values = np.asarray(jax.random.key_data(array) if is_key(array) else array)
        _array_keys[id(array)] = _get_host_array_key(values)
        weakref.finalize(array, _array_keys.pop, id(array), None)
    return _array_keys[id(array)]


def _get_host_array_key(array: np.ndarray) -> Hashable:
    if array.dtype.hasobject:
        return Identity(array)
    return array.dtype, array.shape, hashlib.sha256(array.ravel().view(np.uint8).data).digest()


def _get_cell_contents(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # The variable is not bound yet.
        return None


def _is_hashable(value: object) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True
