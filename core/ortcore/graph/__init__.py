"""Loading, preparing and cutting graphs. Knows nothing of providers."""
