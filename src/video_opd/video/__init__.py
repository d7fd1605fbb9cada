"""Opening, decoding and cutting videos, with true frame times. No torch."""
