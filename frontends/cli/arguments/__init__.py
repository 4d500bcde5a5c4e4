"""Reading what a command was given: its options, the flags of settings, and the message to send."""
