"""Turning a plan into something that runs: compiling, specialising and falling back."""
