"""Groups of settings, and the files that hold them, without torch."""
