"""This package reads, checks, filters, splits and writes samples. It loads no torch."""
