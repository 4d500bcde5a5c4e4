"""Tool calls: from the response that makes one, through its operations, to its result."""
