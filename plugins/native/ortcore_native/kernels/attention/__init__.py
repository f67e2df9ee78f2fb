"""Attention that holds the scores of only one block of keys at a time.

`definition` fixes the arithmetic. `many` and `few` arrange it for many queries and for few.
"""
