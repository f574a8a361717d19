"""Deferred points and sums, and the fast paths that evaluate them. They import no geometry."""
