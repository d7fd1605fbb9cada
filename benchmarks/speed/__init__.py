"""Our speed beside ms-swift's and the floor's. docs/speed.md has the method and the figures."""
