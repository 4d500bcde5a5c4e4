"""Inputs: reading them, deciding when they join the conversation, and answering them."""
