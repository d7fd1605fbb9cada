"""The package's version, and the one that its stored results go by."""

VERSION = "0.2.0"

# The release since which the same frames get the same answers. It is a part of every cache key.
ANSWERS_AS_IN = "0.2.0"
