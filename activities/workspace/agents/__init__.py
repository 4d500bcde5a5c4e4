"""Agent files, which define subagents in Markdown."""
