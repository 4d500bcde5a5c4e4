"""A session's settings: how they are declared, changed, compared and resolved into a configuration."""
