"""Running an application's typed Python function as a tool."""
