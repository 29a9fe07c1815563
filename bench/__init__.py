"""Time jaxstat's public calls and their baselines: `python -m bench [group ...]`."""
