"""The `report` command, which writes one self-contained HTML page about runs and evaluations."""
