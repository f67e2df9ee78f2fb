"""Compiling networks, choosing one for each call, and calling it."""
