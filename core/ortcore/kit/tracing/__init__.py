"""Turning nodes and their inputs' shapes into a list of kernel launches, for any GPU.

Operators run once for each set of shapes, on descriptions of tensors instead of tensors. Shape
arithmetic, views, fusion and the choice of kernels all happen then; a call only replays.
"""
