"""The activities that keep the log: opening, recording, sealing and repairing it."""
