"""When the labels of events overlap in time, the ordinary out-of-bag error is optimistic."""

import jax
import numpy as np

import jaxstat as js

NUM_EVENTS, EVENT_LENGTH = 200, 10


def generate_events(num_events: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return five moving sums as features, and the first plus a sixth as the response."""
    noise = np.random.default_rng(seed).normal(size=(6, num_events + EVENT_LENGTH - 1))
    windows = np.lib.stride_tricks.sliding_window_view(noise, EVENT_LENGTH, axis=1)
    sums = windows.sum(2) / np.sqrt(EVENT_LENGTH)
    return sums[1:].T, sums[1] + sums[0]


(x, y), (test_x, test_y) = generate_events(NUM_EVENTS, 0), generate_events(5000, 1)
first = np.arange(NUM_EVENTS)
schemes = {
    "ordinary": js.resample.Bootstrap(),
    # A sequential resample of full size would overlap every event, leaving none out of bag.
    "sequential": js.resample.Sequential(first, first + EVENT_LENGTH - 1, fraction="uniqueness"),
}
for name, scheme in schemes.items():
    bag = js.ensemble.bag(jax.random.key(0), js.learners.TreeRegressor(), x, y, scheme=scheme)
    print(
        f"{name}: out-of-bag error {bag.out_of_bag(x, y).error:.2f}, "
        f"test error {np.mean((bag.predict(test_x) - test_y) ** 2):.2f}"
    )
