"""Finding what exporters spell out in several nodes. Nothing here changes a graph."""
