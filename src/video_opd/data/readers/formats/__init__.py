"""These are the formats of published sets and of labelling tools.

Most are an `AnnotationFormat`: a test for their records, and a function that turns one record into
rows. `recognition` lists them in the order in which they are tried.
"""
