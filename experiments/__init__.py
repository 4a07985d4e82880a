"""The published studies, each a short module to run with `python -m`."""
