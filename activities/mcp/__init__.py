"""MCP servers: their configuration, connections, tools and results."""
