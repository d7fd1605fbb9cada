"""Spans, answers, prompts and metrics. This package loads no torch and no model."""
