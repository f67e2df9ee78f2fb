"""Kernels for classical machine learning and text, and the tables that they read."""
