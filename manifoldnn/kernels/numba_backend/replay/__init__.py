"""Replays a tape as a list of launches, whose arguments are filled in at each call."""
