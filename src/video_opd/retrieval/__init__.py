"""The index of an archive's frames, and ranked search in it."""
