"""Model-free plumbing: checks, pytrees, batching, extended precision and small matrices."""
