"""What the model is sent: the log as messages, fitted to its context window."""
