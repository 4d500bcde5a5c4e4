"""Agent files, which define subagents in Markdown. Start with `discovery.py`."""
