"""The operators' forms for a CPU: kernels written with Numba, which XLA calls through its FFI.

The modules here run while JAX traces. They check shapes, cut the work into tasks, and define the
gradients. What runs on the data is in `kernels`, which is imported only to be compiled.
"""
