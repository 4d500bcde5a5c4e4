"""The Chat Completions protocol, which many servers speak, each in its own way."""
