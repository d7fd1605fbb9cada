"""What a run writes: its folder, checkpoints, step statistics, model card and trackers."""
