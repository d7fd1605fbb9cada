"""`serve`: the page and the JSON API for searching an index and reviewing labels. No torch."""
