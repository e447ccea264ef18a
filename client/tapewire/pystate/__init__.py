"""Python's own state in a trace: what code runs, what it reads and changes, and what it calls.

`observer` reports each piece of code just before it runs. `reach` finds the state that the code can
read, and notes it as `holders`. When the trace ends, `changes` compares: what is the same becomes
`guards`, and what has changed becomes the recipes of `stored`. `effects` says which calls are
impure. `interception` lets functions such as `np.zeros` take traced values, and the arrays that
those make are `local_arrays`.

This package may import `variable`, `feed`, `numpy_api`, `tracer` and the layers below those. It
knows nothing of the cache of traces, which is in `functions`.
"""
