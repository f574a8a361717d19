"""Model selection on validation data."""
