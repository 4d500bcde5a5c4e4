"""What a command does to a session without attaching to it, where `Client` alone is not enough."""
