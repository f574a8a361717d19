"""Accuracy: the paper's table, tuned configurations, and link AUC against dimension."""
