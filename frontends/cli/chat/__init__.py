"""`dawam chat`."""
