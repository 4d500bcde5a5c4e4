"""Checking answers against output schemas, in child processes."""
