"""Samples and videos, without torch."""
