"""What `ortcore quantize` does: finding weights, rounding them, and rewriting their nodes."""
