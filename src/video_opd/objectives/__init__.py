"""The terms of a training loss, and the methods made of them. Importing these loads no torch."""
