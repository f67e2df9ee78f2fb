"""From a `providers` list and a graph to a plan, and from its partitions to executables."""
