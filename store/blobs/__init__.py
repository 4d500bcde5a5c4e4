"""Blob stores, encryption, and the codec that moves large payloads out of history."""
