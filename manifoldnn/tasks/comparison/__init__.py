"""Comparison of geometries over several seeds."""
