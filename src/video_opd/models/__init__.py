"""Loading, placing, tuning and saving models. Only this package knows a model family."""
