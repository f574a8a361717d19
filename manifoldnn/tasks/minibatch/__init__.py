"""Sampled training and layer-wise inference."""
