"""Tools as the session sees them: pure translation of calls into operations, and of outcomes into results."""
