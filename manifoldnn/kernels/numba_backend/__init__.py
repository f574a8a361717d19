"""The CPU backend: loops that numba compiles, on the threads that torch uses."""
