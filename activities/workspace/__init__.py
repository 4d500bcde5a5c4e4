"""Inspecting a workspace for its instructions, skills, agent files and rules. Start with `inspection.py`."""
