"""Skills that a person calls by typing `/name ARGUMENTS`.

The front end reads the skill and sends its text with the message. It reads only what the session's own worker would,
since a command may have left a link among the skills.
"""

import re
from pathlib import Path

from dawam.activities.credentials import Credentials
from dawam.activities.tools.files.access import FileScope
from dawam.activities.workspace.search_paths import MAX_DESCRIPTION_CHARACTERS
from dawam.activities.workspace.skills import FoundSkill, find_skills, skill_search_paths
from dawam.session.inputs.content import Parts, TextPart
from dawam.session.settings import restrictions
from dawam.session.text import one_line

from .target import Target
from .workers import SessionWorker

_CALL = re.compile(r"/([^\s/]+)(\s.*|)", re.DOTALL)


def user_skills(target: Target) -> dict[str, str]:
    """The description of each skill that a person may call, by name. Empty if the workspace is not on this machine."""
    skills, _ = _find(target)
    return {
        name: one_line(skills[name].file.description, MAX_DESCRIPTION_CHARACTERS)
        for name in sorted(skills)
        if " " not in name and "/" not in name
    }


def called_skill(target: Target, typed: str) -> list[TextPart]:
    """The text of the skill that a message calls, as a part to attach to it. Empty if it calls none."""
    if not (call := _CALL.fullmatch(typed)):
        return []
    name, arguments = call[1], call[2].strip()
    skills, scope = _find(target)
    if name not in skills:
        return []
    text = f"[The user has called the skill {name}. Follow it]\n{skills[name].text(scope, arguments)}"
    config = target.connection.config
    return [TextPart(text=Credentials(config.pass_env, config.encryption_keys).redact(text), attached=True)]


def content_with_skill(target: Target, content: str | Parts) -> str | Parts:
    """A message with the skill that it calls, if any. Its other parts follow the skill."""
    match (TextPart(text=content),) if isinstance(content, str) else content:
        case [TextPart(attached=None) as typed, *rest] if skill := called_skill(target, typed.text):
            return (typed, *skill, *rest)
    return content


def _find(target: Target) -> tuple[dict[str, FoundSkill], FileScope]:
    kept = target.view.state.settings
    settings = kept.after_inputs(target.settings)
    if target.hosting is None or settings.operations_queue:
        return {}, FileScope()
    worker = SessionWorker(target.connection, target.hosting, target.queue)
    scope = worker.file_scope(restrictions.on_calls(settings, kept.worker_rules))
    return find_skills(skill_search_paths(Path(target.hosting.workspace).resolve(), scope), for_user=True), scope
