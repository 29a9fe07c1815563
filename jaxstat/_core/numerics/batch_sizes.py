"""The sizes of batches and blocks."""

SIMD_WIDTH = 16


def compute_batch_sizes(num_items: int, max_batch_size: int) -> tuple[int, int]:
    """Return the number and the size of the fewest equal batches that cover `num_items`."""
    num_batches = -(-num_items // max(max_batch_size, 1))
    return num_batches, -(-num_items // num_batches)


def round_up_to_simd_width(length: int) -> int:
    """Round `length` up, since XLA runs inner loops with a remainder several times slower."""
    return -(-length // SIMD_WIDTH) * SIMD_WIDTH
