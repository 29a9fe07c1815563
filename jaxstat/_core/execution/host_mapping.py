"""`map_on_host`: the counterpart of `map_items` for a NumPy function."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from jaxstat._core.execution.executor import Executor

# With less workspace per item, NumPy's calls are too short to gain from releasing the GIL.
MIN_ITEM_BYTES_FOR_THREADS = 2**19


def map_on_host[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], executor: Executor, item_bytes: int
) -> list[Result]:
    """Return `function(item)` for each item, on as many threads as the memory budget allows."""
    max_threads = min(len(items), executor.get_batch_size(item_bytes))
    if max_threads > 1 and item_bytes >= MIN_ITEM_BYTES_FOR_THREADS:
        with ThreadPoolExecutor(min(max_threads, executor.count_threads())) as pool:
            return list(pool.map(function, items))
    return list(map(function, items))
