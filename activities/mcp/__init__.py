"""Tools from MCP servers.

`config.py` reads which servers there are. When a workspace is inspected, `servers.py` lists their tools, and
`definitions.py` turns those into definitions that the session records. So the translator (`translators/tools/mcp.py`)
never needs a server. `servers.py` is also the executor: it sends each call over a `connection.py` from `pool.py`,
and `results.py` turns the reply into an outcome.

The `mcp` package is optional, and slow to import. Only `connection.py`, `repair.py` and `results.py` may load it or its
HTTP client at their top, and they are imported on first use.
"""
