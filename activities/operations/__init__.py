"""The operation manager and the executors of the built-in tools."""
