"""The formulas of each space, as free functions. Nothing here imports a geometry class."""
