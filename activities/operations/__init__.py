"""Running operations on a host, each at most once.

A translator plans `Work`. The session records it under an id, which makes it an `Operation`, and sends it to the host
in an `Assignment`, which adds the session's workspace and context. From there:

1. `host.py` has the activity that receives it, and checks that it may start.
2. `manager.py` takes its claim, on disk (`claim.py`) or in the store (`store_claims.py`), and runs the executor for its
   type (`activities/tools/`).
3. `sanitizing.py` makes its `Outcome` fit for history, and the manager stores that beside the claim.
4. `cleanup.py` later deletes the claim, and leaves a tombstone in its place (`tombstones.py`).

`last_seen.py` tells other hosts whether this one is there.
`base.py` has the interfaces that an application may implement itself.
"""
