"""Inspecting a session's workspace: its instructions, skills, agents and rules, and whether it can have a sandbox."""

import time
from pathlib import Path
from typing import Any

from dawam.activities.sandbox.contents import Sandbox
from dawam.activities.sandbox.factory import Sandboxes
from dawam.activities.sandbox.git.repositories import repository_of
from dawam.activities.tools.files.access import FileScope
from dawam.session.context.prompt import date_at
from dawam.session.settings.configuration import WorkspaceInfo
from dawam.session.text import clean
from dawam.workflows.payloads import InspectWorkspace

from .agents.discovery import discover_agents
from .host_description import host_description
from .instructions import read_instructions
from .own_folders import worker_folder_of
from .rules import read_rules
from .skills import discover_skills


def inspect_workspace(
    inspection: InspectWorkspace, host: str, workspace: Path, sandboxes: Sandboxes, *, looks_above: bool
) -> WorkspaceInfo:
    """With `looks_above`, the repository around the workspace and the user's own instructions are read too.

    Raises UsageError.
    """
    confined, personal = bool(inspection.confined), sandboxes.paths.personal_skills
    sandbox = sandboxes.open(workspace, "", sandboxes.confinement(inspection.sandbox))
    # A session with no shell needs no bubblewrap.
    no_sandbox = sandboxes.problem(workspace) if sandbox and not confined else None
    repository = repository_of(workspace)
    if not looks_above and repository != workspace:
        repository = None
    top = repository or worker_folder_of(workspace)

    instructions, warnings = read_instructions(
        workspace, sandbox, confined=confined, top=top, personal=personal and looks_above
    )
    skills, skill_warnings = discover_skills(workspace, sandbox, confined=confined, personal=personal)
    rules, rule_warnings = read_rules(workspace, top, FileScope(sandbox, confined, personal))
    found: dict[str, Any] = {}
    agent_warnings: tuple[str, ...] = ()
    if inspection.agents:
        found["agents"], agent_warnings = discover_agents(workspace, sandbox, confined=confined, personal=personal)
    if inspection.host_description:
        launch = sandboxes.launch_once(sandbox) if sandbox and repository and not (confined or no_sandbox) else None
        found["date"] = date_at(time.time())
        found["host_description"] = host_description(workspace, repository, launch, found["date"], confined=confined)
    if sandbox and (sandboxes.setting or not confined):
        found |= {"sandbox": sandbox.isolation, "sandbox_level": sandboxes.level}
    if sandbox and not (confined or no_sandbox):
        found["sandbox_facts"] = _sandbox_facts(sandbox, sandboxes)
    return WorkspaceInfo(
        host=host,
        workspace=str(workspace),
        instructions=instructions,
        skills=skills,
        rules=rules,
        no_sandbox=no_sandbox and clean(no_sandbox),
        warnings=(*warnings, *skill_warnings, *agent_warnings, *rule_warnings),
        **found,
    )


def _sandbox_facts(sandbox: Sandbox, sandboxes: Sandboxes) -> str | None:
    """What the prompt should add about this host's sandbox."""
    facts = []
    if sandbox.isolation == "offline" and not sandboxes.support.shares_loopback:
        facts.append(
            "On this host each command has a localhost of its own, so use a server in the command that starts it."
        )
    if sandbox.top not in (None, sandbox.workspace):
        facts.append(
            "The repository is read-only above the workspace, so a git command that changes files there, as a switch "
            "of branch, a merge or a stash may, cannot run in the sandbox."
        )
    for verb, paths in (("read", sandboxes.paths.readable), ("write", sandboxes.paths.writable)):
        if paths:
            facts.append(f"They can also {verb} {', '.join(map(str, paths))}.")
    return clean(" ".join(facts)) or None
