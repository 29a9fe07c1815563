"""The public functions and results: validation and documentation."""
