"""What a provider is, and the plain data that the rest of the core passes around."""
