"""The log: its items, and what forks, gaps and imports do to it."""
