"""What Numba compiles. A kernel computes one task, and threads take the tasks in any order.

Its parameters are the task's number, that of the thread's previous task, the thread's scratch
memory, the input and output arrays, and named tuples of sizes from `plans`.
"""
