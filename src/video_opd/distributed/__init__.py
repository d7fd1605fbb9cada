"""This package knows of ranks, so that the rest is the same for one process and for many."""
