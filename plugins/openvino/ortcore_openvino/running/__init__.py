"""Compiling models, choosing one for each call, and calling it."""
