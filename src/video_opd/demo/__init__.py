"""The demo: generated videos, and the small models that are trained on them."""
