"""The standard tool on an MCP server over HTTP. It prints its port."""

import socket

import uvicorn
import work
from mcp.server.mcpserver import MCPServer

server = MCPServer("records", log_level="CRITICAL")
server.tool(structured_output=False)(work.lookup)
listener = socket.create_server(("127.0.0.1", 0))
print(listener.getsockname()[1], flush=True)
uvicorn.Server(uvicorn.Config(server.streamable_http_app(), log_level="critical")).run([listener])
