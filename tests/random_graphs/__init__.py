"""Random graphs of many nodes, on any provider, judged in float64. See docs/testing.md."""
