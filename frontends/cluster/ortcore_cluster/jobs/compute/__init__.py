"""From rows to shards, on a worker: hooks, tokens, batches, the model and its results."""
