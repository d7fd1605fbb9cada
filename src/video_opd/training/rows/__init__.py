"""The samples that a run trains on."""
