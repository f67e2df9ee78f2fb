"""Keeping packages, and running them on a Mac."""
