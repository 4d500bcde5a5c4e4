"""Inspecting a workspace: its instructions, skills, agent files and rules."""
