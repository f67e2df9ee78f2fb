"""Watching runs: traces, memory profiles and dumps. A session that wants none pays nothing."""
