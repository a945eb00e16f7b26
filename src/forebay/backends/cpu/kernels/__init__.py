"""Kernel sources. Only the compiler's throwaway process imports them; the engine loads the object code.

Nothing here uses fast-math, so every sum runs in the order written. That order never depends on
a row's neighbours, on the number of rows in a tile or on the thread that takes the job.
"""
