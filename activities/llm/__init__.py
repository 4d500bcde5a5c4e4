"""LLM adapters: one normalized request and reply over several wire protocols."""
