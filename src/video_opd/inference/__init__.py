"""The one path that answers queries, for `eval`, `ground`, validation, selection and training."""
