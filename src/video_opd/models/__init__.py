"""This package loads, places, tunes and saves models. No other one knows a model family."""
