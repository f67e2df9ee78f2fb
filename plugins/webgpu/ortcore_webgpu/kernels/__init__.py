"""The dispatches behind the kit's operators: one module for each family of shaders."""
