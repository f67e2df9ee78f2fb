"""Generated models, compared across runtimes. See docs/testing.md."""
