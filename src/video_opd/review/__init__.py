"""A person reviews labels and search hits, and the decisions are saved as training data."""
