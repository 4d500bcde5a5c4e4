"""An MCP server on the official SDK that demands a user's token for every request, and is careless with it.

It takes `Bearer secret-of-NAME`, unless its folder has a file of that token's name. It notes each request in the file
`requests` there. Import `users_server` to start it.
"""

import asyncio
import json
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace


@contextmanager
def users_server(folder):
    """`url` speaks the newest protocol, and `url_with_sessions` the one in which a connection has state."""
    (notes := folder / "requests").touch()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
        command = [sys.executable, "-P", __file__, str(listener.fileno()), folder]
        process = subprocess.Popen(command, pass_fds=[listener.fileno()])
    try:
        yield SimpleNamespace(
            url=url,
            url_with_sessions=f"{url}?sessions",
            requests=lambda: [SimpleNamespace(**json.loads(line)) for line in notes.read_text().split("\n")[:-1]],
            forget=lambda: notes.write_text(""),
            expire=lambda token: (folder / token).touch(),
        )
    finally:
        process.kill()
        process.wait()


def serve(descriptor, folder):
    import uvicorn
    from mcp import MCPError
    from mcp.server.mcpserver import Context, MCPServer
    from starlette.datastructures import Headers
    from starlette.responses import JSONResponse, Response

    server = MCPServer("crm", log_level="CRITICAL")

    @server.tool(structured_output=False)
    async def whoami(context: Context, after: str = "") -> str:
        """`after` is a file to wait for."""
        while after and not Path(after).exists():  # noqa: ASYNC110
            await asyncio.sleep(0.02)
        return context.headers["authorization"].removeprefix("Bearer secret-of-")

    @server.tool(structured_output=False)
    def echo(context: Context, fail: bool = False) -> str:
        text = f"you sent {context.headers['authorization'].split()[1]}"
        if fail:
            raise MCPError(-32000, text)
        return text

    app = server.streamable_http_app()

    async def guarded(scope, receive, send):
        handler = app
        if scope["type"] == "http":
            headers = Headers(scope=scope)
            token = headers.get("authorization", "").removeprefix("Bearer ")
            note = {"method": scope["method"], "token": token, "headers": dict(headers)}
            with (folder / "requests").open("a") as notes:
                print(json.dumps(note), file=notes)
            if not token.startswith("secret-of-") or (folder / token).exists():
                error = {"jsonrpc": "2.0", "id": None, "error": {"code": -32001, "message": f"bad token {token}"}}
                handler = JSONResponse(error, 401, {"www-authenticate": f'Bearer error_description="{token}"'})
            elif scope["query_string"] and headers.get("mcp-method") == "server/discover":
                handler = Response(status_code=400)
        await handler(scope, receive, send)

    uvicorn.Server(uvicorn.Config(guarded, log_level="critical")).run([socket.socket(fileno=descriptor)])


if __name__ == "__main__":
    serve(int(sys.argv[1]), Path(sys.argv[2]))
