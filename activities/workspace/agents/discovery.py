"""Finding agent files."""

from pathlib import Path

from dawam.activities.sandbox.contents import Sandbox
from dawam.activities.tools.files.access import FileScope, UnusableFileError
from dawam.activities.workspace.file_formats import split_front_matter
from dawam.activities.workspace.search_paths import SearchPaths, checked_name
from dawam.session.settings.configuration import AgentDefinition
from dawam.session.text import clean

from .definition import AgentFile, parse_agent
from .fields import Fields

MAX_TOTAL_BYTES = 512_000
"""Unlike a skill's body, an agent's prompt is part of the workspace info, which must fit one Temporal payload."""
_NOTES = {"readme", "agents", "claude"}
"""Files of notes that people keep beside their agents. One counts as an agent only if it has a description."""


def discover_agents(
    workspace: Path, sandbox: Sandbox | None, *, confined: bool = False, personal: bool = True
) -> tuple[tuple[AgentDefinition, ...], tuple[str, ...]]:
    """The agents that files define, sorted by name, and warnings."""
    search = SearchPaths("agents", workspace, FileScope(sandbox, confined, personal))
    found = _scan(search)
    agents, room = [], MAX_TOTAL_BYTES
    for name in search.listed(list(found)):
        path, file = found[name]
        description = search.fit_description(path, file.definition.description)
        agent = file.definition.model_copy(update={"description": description, "file": clean(str(path))})
        if (size := len(agent.to_json())) > room:
            search.leave_out(path, f"all agents together may have {MAX_TOTAL_BYTES} bytes. Remove or shorten some")
            continue
        room -= size
        agents.append(agent)
        if file.warnings:
            search.warn(f"{path}: {'. '.join(file.warnings)}")
    return tuple(sorted(agents, key=lambda agent: agent.name)), tuple(search.warnings)


def _scan(search: SearchPaths) -> dict[str, tuple[Path, AgentFile]]:
    found = {}
    for path, scope in search.files(lambda path: path.suffix.lower() == ".md"):
        name, described = clean(path.stem), False
        try:
            header, body = split_front_matter(search.read(path, scope))
            fields = Fields(header)
            described = bool(fields.text("description"))
            name = checked_name(fields.text("name"), name)
            file = parse_agent(name, fields, body)
        except UnusableFileError as error:
            if described or path.stem.lower() not in _NOTES:
                search.leave_out(path, error)
                # A broken file keeps its name, or a later one with more tools would quietly take its place.
                search.reserve_name(name, path, None)
            continue
        if search.reserve_name(name, path, file) and file.is_offered:
            found[name] = path, file
    return found
