"""Playing a learned task: policies, scores and films."""
