"""Carrying a plan out. Start at `run.py`."""
