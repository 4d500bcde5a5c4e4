"""Where this process runs `dawam.Plugin`. Workflow code reads this, so it imports nothing."""

QUEUES: list[tuple[str, str]] = []
"""The namespace and the task queue of each of the application's workers that runs with the plugin."""
