"""Blobs, sealed segments, and reading a log back."""
