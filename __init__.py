"""A durable, asynchronous agent harness on Temporal."""
