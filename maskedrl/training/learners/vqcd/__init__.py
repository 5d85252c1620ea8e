"""VQ-CD: a diffuser over aligned spaces."""
