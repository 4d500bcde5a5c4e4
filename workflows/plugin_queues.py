"""The task queues on which this process runs `dawam.Plugin`.

`dawam.workflow.ask` reads the list from inside Temporal's workflow sandbox, so this module imports nothing.
"""

RUNNING: list[tuple[str, str]] = []
"""The namespace and task queue of each application worker that is running with the plugin."""
