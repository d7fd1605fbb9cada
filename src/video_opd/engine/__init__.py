"""One video, many branches: the shared prefix, and the plain path that it is tested against."""
