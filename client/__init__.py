"""The client, and how it reaches sessions: connecting, sending, waiting, finding and scheduling."""
