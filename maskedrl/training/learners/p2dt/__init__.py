"""P2DT and the plain Decision Transformer."""
