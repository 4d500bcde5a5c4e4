"""A Temporal server with the limits that a production server has by default.

The embedded server differs from that in two ways. Dawam's own dynamic settings are simply left out, which brings back
these defaults: no eager activities, 20 polls a second for transfer tasks, 100 buffered events, half a second's wait for
a workflow's lock, and a second between two starts of one id. `temporal server start-dev` also loosens some limits by
itself, and those are set back here. The database is still SQLite, with one shard.
"""

LOOSENED_BY_START_DEV = (
    "frontend.namespaceRPS.visibility=10",
    "system.forceSearchAttributesCacheRefreshOnRead=false",
    "frontend.persistenceMaxQPS=2000",
    "history.persistenceMaxQPS=9000",
)


def use_default_limits(folder):
    """Call this before `embedded.start(folder)`. It holds for every later start, whichever process makes it."""
    folder.mkdir(parents=True, exist_ok=True, mode=0o700)
    (folder / "dynamic-config").write_text("\n".join(LOOSENED_BY_START_DEV))
