import jax
import numpy as np


def assert_close(actual, expected, tolerance=1e-5):
    """Each array is within `tolerance` of the expected one, relative to its largest value."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for (path, got), want in zip(
        jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True
    ):
        got, want = np.asarray(got, np.float64), np.asarray(want, np.float64)
        assert got.shape == want.shape, path
        assert np.abs(got - want).max() <= tolerance * np.abs(want).max(), path
