"""A worker's logs, metrics and traces."""
