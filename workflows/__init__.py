"""The Session workflow, a thin shell round the pure core."""
