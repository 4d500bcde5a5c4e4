"""The AG-UI protocol. Its thread is our session. Its run is one request: new inputs, and the items that follow them.

"Run" in this package always means that, and never a run of a Temporal workflow. Start reading at `run.py`.
"""
