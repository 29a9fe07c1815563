import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from jaxstat._core.numerics.double_word import DoubleWord

SHAPES = st.sampled_from([(), (0, 3), (70_001,), (20_011, 5), (211, 223), (3, 41, 307)])
LAYOUTS = st.sampled_from([np.array, np.transpose, np.flip, lambda a: np.array(a, order="F")])


@given(seed=st.integers(0, 2**31), shape=SHAPES, layout=LAYOUTS)
def test_split_copies_and_keeps_fourteen_digits_in_any_layout(seed, shape, layout):
    values = np.asarray(layout(np.random.default_rng(seed).lognormal(0, 5, shape)))
    number, expected = DoubleWord.split(values), values.copy()
    values[...] = 0
    assert_array_equal(number.high, expected.astype(np.float32))
    assert_allclose(number.to_numpy(), expected, rtol=1e-14)
