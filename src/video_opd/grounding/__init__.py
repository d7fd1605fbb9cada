"""Spans, answers, prompts and metrics, in pure Python."""
