"""Subagents: sessions that an `Agent` call starts, and the messages between a parent and its children."""
