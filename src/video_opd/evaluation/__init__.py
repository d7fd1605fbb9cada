"""This package evaluates models, reads files of predictions, and scores them against labels."""
