"""What a run writes: its folder, checkpoints, model card and trackers."""
