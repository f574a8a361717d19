"""Tasks: splits, batches and networks."""
