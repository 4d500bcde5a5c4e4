"""Parsing the fields in the front matter of an agent file.

Many real files are not valid YAML, and in valid YAML a stray quote or indent can hide one field inside another. So the
front matter is split at each line that begins with a key, and each entry is parsed alone. An agent that lost a
restriction would run with more rights than its author gave it. So anything that looks like a restriction and cannot be
read as one makes the file unusable.
"""

import re
import textwrap
from dataclasses import dataclass
from difflib import get_close_matches

from dawam.activities.tools.files.access import UnusableFileError
from dawam.activities.workspace.file_formats import BLOCK_MARK, COMMENT, OFF, ON, prose_of, value_of

WITHOUT_EFFECT = ("mcpServers", "hooks", "skills", "memory", "isolation")
_RESTRICTING = {
    "tools": "tools",
    "allowedtools": "tools",
    "disallowedtools": "disallowedTools",
    "permissionmode": "permissionMode",
    "readonly": "readonly",
    "maxturns": "maxTurns",
    "maxsteps": "maxTurns",
    "disable": "disabled",
    "disabled": "disabled",
    "disablemodelinvocation": "disabled",
    "enabled": "enabled",
}
_FIELDS = _RESTRICTING | {field.lower(): field for field in ("name", "description", "model", *WITHOUT_EFFECT)}
"""The field that each key means. Keys are in lower case, without separators."""
_KEY = re.compile(r"""["']?(\w[\w-]{0,60}(?: [\w-]{1,30}){0,2})["']?[^\S\n]*[:=\uff1a]""")
_SOUNDS_RESTRICTING = re.compile("tool|permission|sandbox|^(disallow|deny|denied)")
_LOOSE_KEY = "|".join("[-_ ]?".join(letters) for letters in _RESTRICTING)
_KEY_ANYWHERE = re.compile(rf"""\b({_LOOSE_KEY})["']?[^\S\n]*:""", re.IGNORECASE)
_KEY_OF_LINE = re.compile(rf"""^[^\w\n#]+({_LOOSE_KEY})["']?[^\S\n]*:""", re.IGNORECASE | re.MULTILINE)
# A line of prose may begin with `Tools:`, so here only a key that begins in lower case counts.
_KEY_IN_PROSE = re.compile(rf"""^[^\w\n#]*(?=[a-z])((?i:{_LOOSE_KEY}))["']?[^\S\n]*:""", re.MULTILINE)
_KEY_WITHOUT_COLON = re.compile(rf"(?=[a-z])((?i:{_LOOSE_KEY}))(\s|$)")


@dataclass
class _Entry:
    key: str
    lines: list[str]
    in_example: bool = False

    @property
    def field(self) -> str | None:
        return _FIELDS.get(_letters(self.key))

    @property
    def source(self) -> str:
        return "\n".join(self.lines)


class Fields:
    def __init__(self, header: str) -> None:
        self._header = header
        self._entries = [_Entry("", [])]
        for line in header.split("\n"):
            last, key = self._entries[-1], _KEY.match(line)
            # Examples in a description are often not indented, and have lines such as `user: Hello`.
            is_prose = last.field == "description" and (last.in_example or line[:1].isupper())
            if key and (_letters(key[1]) in _FIELDS or not is_prose):
                self._entries.append(_Entry(key[1], [line[key.end() :]]))
            elif not line.startswith("#"):
                last.lines.append(line)
            if "example>" in line:
                self._entries[-1].in_example = line.rfind("<example>") > line.rfind("</example>")

    def __contains__(self, field: str) -> bool:
        return any(entry.field == field for entry in self._entries)

    def source(self, field: str) -> str:
        """Everything that is written after the field's key."""
        sources = [entry.source for entry in self._entries if entry.field == field]
        if field in _RESTRICTING.values() and len({source.strip() for source in sources}) > 1:
            raise UnusableFileError(f"it gives {field} twice. Keep one")
        return sources[0] if sources else ""

    def text(self, field: str) -> str:
        # With no indent, YAML would take a line of a description for the next field.
        source = self.source(field).replace("\n", "\n ")
        return prose_of(source, value_of(source)) if field == "description" else value_of(source)

    def switch(self, field: str, *, default: bool = False) -> bool:
        if field not in self:
            return default
        if (value := self.text(field)).lower() not in ON | OFF:
            raise UnusableFileError(f"its {field} is {value[:40]!r}. Write true or false")
        return value.lower() in ON

    def check_none_is_lost(self, body: str) -> None:
        """Refuse a restriction that is misspelled, or that is in a place where it would not be read."""
        for line in self._header.split("\n"):
            if key := _KEY.match(line):
                _check_spelling(key[1])
            elif key := _KEY_WITHOUT_COLON.match(line):
                raise UnusableFileError(f"its {key[1]} has no colon after it. Add one")
        for entry in self._entries:
            if key := _misplaced_key(entry):
                raise UnusableFileError(f"its {key[1]} does not begin a line. Give it a line with no indent")
        # Further down, a prompt may well quote the front matter of other files.
        opening = re.split(r"^(?:#|```|---)", body.lstrip("-\n"), maxsplit=1, flags=re.MULTILINE)[0]
        if key := _KEY_IN_PROSE.search(opening):
            raise UnusableFileError(f"its {key[1]} comes after the front matter. Move it between the `---` lines")


def _misplaced_key(entry: _Entry) -> re.Match[str] | None:
    """The key of a restriction that YAML would read as part of this entry's value."""
    if entry.field == "description":
        return (_KEY_IN_PROSE if BLOCK_MARK.match(entry.source) else _KEY_OF_LINE).search(entry.source)
    if entry.field in ("mcpServers", "hooks"):
        # What is indented further is the settings of a server or a hook, which have keys of their own.
        return _KEY_ANYWHERE.search(re.sub(r"(?m)^[^\w\n].*", "", textwrap.dedent("\n".join(entry.lines[1:]))))
    return _KEY_ANYWHERE.search(COMMENT.sub("", entry.source))


def _check_spelling(key: str) -> None:
    letters = _letters(key)
    if letters in _FIELDS:
        return
    if close := get_close_matches(letters, _RESTRICTING, 1, 0.8):
        raise UnusableFileError(f"its field {key!r} is unknown. Write {_RESTRICTING[close[0]]}, or remove it")
    if " " not in key and _SOUNDS_RESTRICTING.search(letters):
        raise UnusableFileError(f"its field {key!r} is unknown and may restrict. Use tools or disallowedTools")


def _letters(key: str) -> str:
    return re.sub(r"[-_ ]", "", key).lower()
