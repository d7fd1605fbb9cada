"""Other people's formats. Each is a test for its records, and a few lines that turn one into rows."""
