"""Assigns roles to the columns of node and edge tables, and converts them to arrays."""
