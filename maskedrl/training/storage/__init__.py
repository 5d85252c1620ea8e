"""A run's folder and its files: checkpoints, results and the log."""
