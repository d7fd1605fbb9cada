"""From frames and queries to what a model takes."""
