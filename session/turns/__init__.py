"""Turns: starting a request to the model, and handling its response or failure."""
