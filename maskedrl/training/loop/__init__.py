"""Training, from the run's stages down to one update, in one process or several."""
