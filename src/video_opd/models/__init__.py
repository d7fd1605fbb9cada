"""The engine: one video, many branches. Only this package knows a model family."""
