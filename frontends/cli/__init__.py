"""The `dawam` command, its rendering, and the embedded Temporal server."""
