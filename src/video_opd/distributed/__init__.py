"""Everything that knows of ranks. The rest of the code is the same for one process and for many."""
