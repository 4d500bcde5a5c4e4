"""The commands that do one thing to a session and end."""
