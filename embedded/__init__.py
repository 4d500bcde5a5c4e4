"""The embedded Temporal server, which runs when no address is set."""
