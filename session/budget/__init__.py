"""What a session tree spends, and the limits on it."""
