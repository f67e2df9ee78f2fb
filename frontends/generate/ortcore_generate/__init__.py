"""Text generation with a decoder model, locally or on a cluster."""
