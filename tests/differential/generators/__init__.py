"""One module for each operator family; `registry` imports them all."""
