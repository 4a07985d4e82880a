"""What can be done with a trained network: trees on its features, and attacks on it."""
