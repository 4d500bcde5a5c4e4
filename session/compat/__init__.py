"""Code that exists only to open what earlier releases stored. docs/versions.md lists the formats.

The one part of it that needs I/O is `client/compat.py`.
"""
