"""Validated rows and their column statistics."""
