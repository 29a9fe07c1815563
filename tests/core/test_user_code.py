"""Compiled programs are keyed on what a user's function traces to."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.testing import assert_allclose

from jaxstat._core.user_code.callables import make_static_value
from jaxstat._core.user_code.programs import get_stateless_key

X = np.arange(4, dtype=np.float32)
GLOBAL_FACTORS = {}


@functools.partial(jax.jit, static_argnums=0)
def apply_function(function, x):
    return function(x)


def evaluate(function):
    return apply_function(make_static_value(function, X), X)


def call_host(function, x):
    return jax.pure_callback(function, jax.ShapeDtypeStruct(x.shape, x.dtype), x)


def test_in_place_updates_of_closed_over_arrays_are_detected():
    single, double, integer, scalar = np.ones(4, "f"), np.ones(4), np.ones(4, int), np.array(1.0)

    def compute(x):
        scaled = lax.fori_loop(0, 1, lambda _, value: value * double, x)
        return scaled * single * jnp.asarray(integer) * scalar

    for index, array in enumerate([single, double, integer, scalar]):
        assert_allclose(evaluate(compute), X * 2**index)
        array *= 2
    assert_allclose(evaluate(compute), X * 16)


def test_changed_attributes_containers_and_output_names_are_detected():
    @dataclasses.dataclass
    class Scaler:
        settings: dict

        def scale(self, x):
            return {self.settings["name"]: self.settings["factor"] * x}

    scaler = Scaler({})
    for name, factor in [("a", 1.0), ("a", 2.0), ("b", 2.0), ("b", jnp.asarray(X))]:
        scaler.settings.update(name=name, factor=factor)
        assert_allclose(evaluate(scaler.scale)[name], factor * X)


def scale_by_global(x):
    return jnp.multiply(x, sum(GLOBAL_FACTORS[name] for name in "a"))


def test_only_functions_that_read_no_state_skip_tracing(monkeypatch):
    keys = []
    for factor in (1.0, 2.0):
        monkeypatch.setitem(GLOBAL_FACTORS, "a", factor)
        assert_allclose(evaluate(scale_by_global), factor * X)
        model = jax.tree_util.Partial(scale_by_global)
        keys.append(make_static_value(lambda model, x: model(x), model, X))
    assert keys[0] != keys[1]
    assert get_stateless_key(lambda x: jnp.mean(x) / len(x)) is not None
    assert get_stateless_key(jnp.mean) != get_stateless_key(jnp.sum)
    assert get_stateless_key(lambda x: globals()["X"]) is None
    assert get_stateless_key(lambda x, table=X: x * table) is None


def test_equal_new_functions_share_a_key():
    def create_function(threshold):
        table, device_table = np.arange(4.0), jnp.asarray(X)

        def compute(x):
            jax.debug.print("{}", x)
            x = jax.checkpoint(lambda x: jax.nn.relu(x - threshold))(x * table + device_table)
            x = lax.scan(lambda total, row: (total + row, total), 0.0, x)[1].at[0].add(1)
            x = lax.cond(x[0] > 0, lambda: jnp.sort(x), lambda: call_host(np.sort, x))
            return jnp.linalg.solve(jnp.diag(x), x), lax.reduce(x, 0.0, lambda a, b: a + b, (0,))

        return compute

    def create_plain_function(threshold):
        table = np.arange(4.0)
        return lambda x: jnp.quantile(jax.nn.relu(x - threshold) * table, 0.3)

    function = create_function(1)
    assert make_static_value(function, X) == make_static_value(function, X)
    first, second, other = (
        make_static_value(create_plain_function(value), X) for value in (1, 1, 2)
    )
    assert first == second != other


def test_a_cached_function_that_has_changed_is_not_traced_again():
    settings = {"factor": 3.0}
    cached = make_static_value(lambda x: settings["factor"] * x, X)
    settings["factor"] = 4.0
    assert make_static_value(lambda x: 3.0 * x, X) == cached
    assert_allclose(apply_function(cached, X), 3 * X)


def test_callbacks_are_compared_by_code_and_closure(compilations):
    assert_allclose(evaluate(lambda x: call_host(lambda v: v + 1, x)), X + 1)
    assert_allclose(evaluate(lambda x: call_host(lambda v: v - 1, x)), X - 1)

    def check_offsets():
        def shift(x):
            jax.debug.callback(lambda _: None, x)
            return call_host(lambda v: v + offset, x)

        for offset in (1, 2):
            assert_allclose(evaluate(shift), X + offset)
        num_compilations = len(compilations)
        evaluate(shift)
        assert len(compilations) == num_compilations

    check_offsets()
    check_offsets()  # The first call's callbacks now read an offset of 2.


def test_closed_over_tracers_have_derivatives():
    derivative = jax.grad(lambda factor: evaluate(lambda x: factor**2 * x).sum())
    assert_allclose([derivative(1.0), derivative(2.0)], [12, 24])
