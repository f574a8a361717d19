"""Neighbor sampling."""
