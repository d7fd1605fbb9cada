"""Generated videos and the two small models that learn from them."""
