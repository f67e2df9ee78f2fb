"""Running an assembled program: loading machine code, threads, memory and the call."""
