"""The served models: where they are found, their versions, and the queue before each."""
