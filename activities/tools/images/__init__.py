"""Making images ready for a model, whether they come from a file, a sender or a tool."""
