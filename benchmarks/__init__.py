"""Speed, measured against PyTorch. Run from the checkout with `python -m benchmarks.NAME`."""
