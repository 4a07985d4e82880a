"""What Numba compiles. A kernel computes one task, and threads take the tasks in any order.

Its parameters are, in order:

- the task's number;
- that of the thread's `previous` task in this call, or -1, whose scratch memory is still there;
- the thread's scratch memory, and then the input and output arrays;
- a `plan` and the `work`, which are named tuples of sizes from `plans`.
"""
