"""Letting the labels overrule a teacher before it supervises anything."""
