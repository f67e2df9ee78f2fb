"""Reading a job's input: finding its files, scanning them, and reading any range of rows."""
