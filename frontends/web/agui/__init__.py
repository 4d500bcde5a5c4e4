"""AG-UI: a thread is a session, and a run is the inputs that its request adds, with the items that follow them."""
