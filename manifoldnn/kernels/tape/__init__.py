"""A layer's computation, recorded as a list of steps that a backend can replay without Python."""
