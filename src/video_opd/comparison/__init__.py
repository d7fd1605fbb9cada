"""Methods and seeds from one start, side by side."""
