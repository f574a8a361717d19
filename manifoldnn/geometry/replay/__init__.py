"""Runs a built-in layer from a recorded tape: one autograd node, and few passes over memory."""
