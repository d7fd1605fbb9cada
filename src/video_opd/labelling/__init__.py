"""`ground` and `label`: run a model over the user's videos, and write out what it finds."""
