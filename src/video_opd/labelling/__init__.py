"""`ground` and `label`: a model goes through the user's videos, and what it finds is written out."""
