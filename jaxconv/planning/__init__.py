"""From a request to a plan. Start at `plan.py`."""
