"""The public calls that need no timing code of their own. Each module lists them in `CALLS`."""

import dataclasses
import functools
import importlib
import inspect
import pickle
from collections.abc import Callable

import jax
import numpy as np
from jax.typing import ArrayLike

from bench.runner import Case
from bench.timing import JIT, Measurement, time_call

MODULE_NAMES = "mixture", "mcmc", "random", "conjugate", "spline", "resample", "ensemble"

type Inputs = dict[str, object]
type TimedCall = Callable[[], object]
type Baselines = dict[str, Callable[..., TimedCall]]


@dataclasses.dataclass(frozen=True)
class InputFactory:
    title_format: str
    """Formats a size for the case's title."""
    make_inputs: Callable[..., Inputs]


def define_inputs(title_format: str) -> Callable[[Callable[..., Inputs]], InputFactory]:
    """Decorate a function from a size to the named inputs."""
    return functools.partial(InputFactory, title_format)


@dataclasses.dataclass
class Call:
    """A public call. `function` and each baseline get the inputs that their parameters name."""

    name: str
    input_factory: InputFactory
    sizes: list[tuple[int, ...]]
    function: Callable[..., object]
    baselines: Baselines = dataclasses.field(default_factory=dict)
    """Each does its untimed preparation, and returns the call to time."""
    tolerance: float = 1e-3
    extract_output: Callable[..., ArrayLike] = lambda result: result
    """Converts any implementation's result to the value on which they must agree."""
    use_jit: bool = True
    """Whether to time `function` under `jit` too."""


def ignore_result(result: object) -> float:
    """Return a constant output, for a call that has no baseline and returns no array."""
    return 0.0


def _get_calls(module_name: str) -> list[Call]:
    return importlib.import_module(f"{__name__}.{module_name}").CALLS


@functools.cache
def _get_input_preparer(module_name: str, call_index: int) -> Callable[..., bytes]:
    """Return the same object for the same arguments, since it is a key of the runner's cache."""
    return functools.partial(_pickle_inputs, module_name, call_index)


def _pickle_inputs(module_name: str, call_index: int, *size: int) -> bytes:
    inputs = _get_calls(module_name)[call_index].input_factory.make_inputs(*size)
    return pickle.dumps(inputs | {"key": jax.random.key(0)})


def _measure_call(
    module_name: str, call_index: int, implementation: str, pickled_inputs: bytes
) -> Measurement:
    call, inputs = _get_calls(module_name)[call_index], pickle.loads(pickled_inputs)
    function = call.baselines.get(implementation, call.function)
    arguments = {name: inputs[name] for name in inspect.signature(function).parameters}
    if implementation in call.baselines:
        timed_call = function(**arguments)
    elif implementation == JIT:
        static_names = [name for name, value in arguments.items() if isinstance(value, int | str)]
        arrays = jax.device_put({name: arguments[name] for name in arguments.keys() - static_names})
        jitted = jax.jit(function, static_argnames=static_names)
        timed_call = functools.partial(jitted, **arguments | arrays)
    else:
        timed_call = functools.partial(function, **arguments)
    result, timing = time_call(timed_call)
    return Measurement(timing, np.asarray(call.extract_output(result), float))


def make_cases(module_name: str) -> list[Case]:
    calls = _get_calls(module_name)
    input_factories = [call.input_factory for call in calls]
    return [
        Case(
            f"`{call.name}`, {call.input_factory.title_format.format(*size)}",
            size,
            {
                name: functools.partial(_measure_call, module_name, call_index, name)
                for name in ("jaxstat", *([JIT] if call.use_jit else []), *call.baselines)
            },
            call.tolerance,
            _get_input_preparer(module_name, input_factories.index(call.input_factory)),
        )
        for call_index, call in enumerate(calls)
        for size in call.sizes
    ]
