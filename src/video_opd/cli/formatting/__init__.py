"""The commands' results as text for a person. With --json, they are printed as they are."""
