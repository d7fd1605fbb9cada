"""What a student can be trained on, and the methods made of that. Importing these loads no torch."""
