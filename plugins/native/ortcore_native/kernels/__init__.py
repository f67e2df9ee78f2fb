"""Kernels: functions that write machine code. See docs/native.md."""
