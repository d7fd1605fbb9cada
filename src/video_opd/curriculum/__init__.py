"""TVDF: scoring a pool of samples, and choosing those that the teacher gets right and the student wrong."""
