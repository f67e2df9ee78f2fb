"""Operators on strings. A tensor of strings is an array of Python `str` objects."""
