"""Reading sessions, which needs no worker: as they stand, as they go on, and by their labels."""
