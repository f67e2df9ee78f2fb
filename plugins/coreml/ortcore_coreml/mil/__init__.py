"""Writing MIL, the language of ML Programs."""
