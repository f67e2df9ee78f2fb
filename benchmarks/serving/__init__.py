"""`ortcore serve` beside KServe, and under overload."""
