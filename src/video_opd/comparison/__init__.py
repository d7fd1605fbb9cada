"""The `compare` command, which trains several methods and seeds from one start."""
