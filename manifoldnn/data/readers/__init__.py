"""Readers that open a file or an in-memory object as tables."""
