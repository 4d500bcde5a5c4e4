"""Reads a command line into its simple commands, which are called its parts.

Each line falls into one of three classes:

- Unreadable: we cannot tell which programs it runs, as with `$CMD x`. Every pattern of an `ask` or `deny` holds for it.
- Readable: we know all its commands, but it may do more than run them, as `ls > x` does. An `ask` or `deny` is matched
  against its commands, but no pattern can allow it.
- Plain: it is readable, and uses only the few constructs that are listed here. Only a plain line can be allowed by a
  pattern.

The parser, tree-sitter-bash, was made for editors, and in places reads a line differently from bash. Any such place
could hide a command, so its tree is not taken on trust. The text of each node, and the text between nodes, must be what
the tree says that it is, or else the line is unreadable. `tests/translators/test_shell.py` checks random lines against
bash itself. The parser runs in workflow code, so its work is limited by counts and never by a clock.
"""

import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import count, pairwise

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

ANY_TEXT = "\0"
"""In a word's value, this marks text that is known only when the line runs. No real command can hold a NUL."""
ANY_WORDS = "\0\0"
"""The value of a word that may become any number of words, such as `$X` with no quotes."""

_LONGEST = 10_000
_MOST_PARTS = 100
_CHUNK = 64
_MOST_CHUNKS = 4000
"""Some broken lines make the parser read the same text again and again. Counting its reads bounds its time."""
_MOST_PIPES = 600
"""The parser's time grows with the square of a pipeline's length."""
_HEREDOC_ROOM = 900
"""The parser keeps the delimiters of open heredocs in 1,024 bytes, and can overrun them."""
_BASH = Language(tree_sitter_bash.language())

_SUBSTITUTIONS = {"command_substitution", "process_substitution"}
_EXPANSIONS = {*_SUBSTITUTIONS, "simple_expansion", "expansion", "arithmetic_expansion"}
_PIECE = re.compile(r"""\\(?P<escaped>.)|'(?P<single>[^']*)'|"(?P<double>(?:[^"\\]|\\.)*)"|[^\\'"]+""", re.DOTALL)
_PLAIN_STRUCTURE = {
    *("program", "list", "pipeline", "subshell", "compound_statement", "negated_command", "redirected_statement"),
    *_SUBSTITUTIONS,
}
_PLAIN_TOKENS = {";", "&", "&&", "||", "|", "|&", "!", "(", ")", "{", "}", "$(", "<(", ">("}
_PLAIN_STATEMENTS = {*_PLAIN_STRUCTURE, "command", "file_redirect", "comment"}
_HARMLESS_REDIRECT = re.compile(r"(?:[12&]?>>?|<) ?/dev/null|[12]?>&[12]")
# NUL stands for a substitution, whose commands are parts of their own.
_VALUE = r"\$[\w?]|\$\{[A-Za-z_]\w*\}|\0"
_PLAIN_WORD = re.compile(
    rf"""(?:[^\s'"`$\\;&|<>()\0]|\\[^\n\0]|'[^'\0]*'|{_VALUE}|"(?:[^"`$\\\0]|\\[^\n\0]|{_VALUE}|\$(?=["\s]))*")+""",
    re.ASCII,
)
_PROGRAM = re.compile(r"[\w./+:@~,-]+")
_KEYWORDS = {
    *("case", "coproc", "do", "done", "elif", "else", "esac", "fi", "for", "function", "if", "in", "select", "then"),
    *("until", "while"),
}
_BUILT_IN = {"declaration_command", "unset_command", "test_command"}
_REDIRECTS = {"file_redirect", "heredoc_redirect", "herestring_redirect"}
_ON_ONE_LINE = {"command", "declaration_command", "unset_command", "variable_assignments", "redirected_statement"}


@dataclass(frozen=True)
class Part:
    """One simple command."""

    assignments: tuple[str, ...]
    words: tuple[str, ...]
    """The program and its arguments, as they are written."""
    values: tuple[str, ...]
    """The words as the program gets them, with `ANY_TEXT` and `ANY_WORDS` for what bash fills in."""
    has_input: bool
    """Whether a pipe or a redirection may feed its standard input."""

    @cached_property
    def text(self) -> str:
        return " ".join((*self.assignments, *self.words))

    @property
    def unquoted(self) -> list[str]:
        return [_unquoted(word) for word in self.words]


@dataclass(frozen=True)
class Line:
    parts: tuple[Part, ...]
    is_plain: bool
    """Whether the line does nothing but run its parts, with the words that they show and the values of variables."""


@lru_cache(maxsize=512)
def _read(command: str) -> Line | None:
    # To bash, control characters and all that are not ASCII belong to a word. The parser takes some of them for spaces,
    # and crashes on others, so it is given a `%` for each. This also keeps its byte offsets valid in `command`.
    text = re.sub(r"[^\t\n -~]", "%", command)
    root = _parse(text)
    if root is None:
        return None
    nodes = list(_walk(root))
    if not all(_agrees_with_bash(node, text) for node in nodes):
        return None
    commands = [node for node in nodes if node.type == "command" or node.type in _BUILT_IN]
    if len(commands) > _MOST_PARTS:
        return None
    input_from = _start_of_input(nodes)
    parts = [_part(node, command, has_input=node.start_byte >= input_from) for node in commands]
    programs = [part.unquoted[0] for part in parts if part.words and part.words[0] not in ("[", "[[")]
    if not all(_PROGRAM.fullmatch(program) and program not in _KEYWORDS for program in programs):
        return None
    has_controls = bool(re.search(r"[\0-\x08\x0b-\x1f\x7f]", command))
    is_plain = bool(parts) and not has_controls and all(_is_plain(node, text) for node in nodes)
    return Line(tuple(parts), is_plain)


def read_line(command: str) -> Line | None:
    """The line's parts, or None if it is unreadable."""
    return _read(command) if len(command) <= _LONGEST else None


def _parse(text: str) -> Node | None:
    if text.count("|") > _MOST_PIPES:
        return None
    # A heredoc's delimiter is at most the rest of its line.
    delimiters = re.findall(r"<(?=<((?:\\\n|.)*))", text)
    if sum(len(delimiter) + 8 for delimiter in delimiters) > _HEREDOC_ROOM:
        return None
    source, reads = text.encode(), count()

    def chunk(offset: int, _: object) -> bytes:
        return source[offset : offset + _CHUNK] if next(reads) < _MOST_CHUNKS else b""

    root = Parser(_BASH).parse(chunk).root_node
    was_cut_short = next(reads) > _MOST_CHUNKS
    return None if root.has_error or was_cut_short else root


def _walk(root: Node, leaves: set[str] | None = None) -> Iterator[Node]:
    """The nodes in text order, but none inside a type in `leaves`. A line can be nested too deeply for recursion."""
    stack = [root]
    while stack:
        yield (node := stack.pop())
        if not (leaves and node.type in leaves):
            stack += reversed(node.children)


def _source(node: Node, text: str) -> str:
    return text[node.start_byte : node.end_byte]


def _unquoted(word: str) -> str:
    lexer = shlex.shlex(word, posix=True)
    lexer.whitespace_split, lexer.whitespace, lexer.commenters = True, "", ""
    try:
        return "".join(lexer)
    except ValueError:
        return word


def _words(command: Node) -> list[Node]:
    return [child for child in command.children if child.type not in _REDIRECTS and child.type != "comment"]


def _start_of_input(nodes: list[Node]) -> int:
    """The offset in the line at or after which a command may be fed by a pipe or a redirection."""
    if any(node.type in ("<", "<<", "<<-", "<<<", "<&", "function_definition") for node in nodes):
        return 0
    return next((node.start_byte for node in nodes if node.type in ("|", "|&", ">(")), _LONGEST)


def _part(node: Node, command: str, *, has_input: bool) -> Part:
    if node.type != "command":
        split = tuple(_source(node, command).split())
        return Part((), split, tuple(map(_unquoted, split)), has_input)
    assignments = [_source(word, command) for word in _words(node) if word.type == "variable_assignment"]
    words = _words(node)[len(assignments) :]
    written, values = (_source(word, command) for word in words), (_value(word, command) for word in words)
    return Part(tuple(assignments), tuple(written), tuple(values), has_input)


def _value(word: Node, command: str) -> str:
    """The word as its program gets it: with no quotes, and with marks for what bash fills in."""
    if word.type == "process_substitution":
        return f"/dev/fd/{ANY_TEXT}"
    value = ""
    bare = ""  # The text that is outside any quotes.
    for piece in _PIECE.finditer(_without(_EXPANSIONS, word, command)):
        if piece.lastgroup == "double":
            value += re.sub(r"""\\([$`"\\])|\$[\w{(\[@*#?!$-].*""", lambda one: one[1] or ANY_TEXT, piece["double"])
        elif piece.lastgroup:
            value += piece[piece.lastgroup]
        else:
            value += re.sub(r"[*?]|\[.*", ANY_TEXT, piece[0])
            bare += piece[0]
    has_braces = "}" in bare and re.search(r",|\.\.", bare.partition("{")[2])
    has_a_list = ANY_TEXT in value and re.search(r"\$@|\$\{[^}]*@", _source(word, command))
    has_unquoted_expansion = re.search(r"[\0$`]", bare)
    if has_braces or has_a_list or has_unquoted_expansion:
        return ANY_WORDS
    return re.sub(f"{ANY_TEXT}+", ANY_TEXT, value)


def _without(types: set[str], word: Node, text: str) -> str:
    """The word's text, with a NUL in place of each node of these types."""
    pieces, start = [], word.start_byte
    for node in _walk(word, types):
        if node.type in types:
            pieces.append(text[start : node.start_byte])
            start = node.end_byte
    return "\0".join([*pieces, text[start : word.end_byte]])


# Whether a line is readable


def _agrees_with_bash(node: Node, text: str) -> bool:
    """Whether bash would surely read this node as the parser has. Most cases are known differences between them."""
    source, before = _source(node, text), text[node.start_byte - 1 : node.start_byte]
    match node.type:
        case "comment":
            return before in ("", " ", "\t", "\n", ";") and "\n" not in source
        case "negated_command" if source[1:2] not in (" ", "\t"):
            return False  # To bash, this `!` is the first letter of a word.
        case "simple_expansion" if re.search(r"\s", source.lstrip()):
            return False  # To bash, a `$` before a space is a literal dollar sign.
        case "raw_string":
            return True
        case "ansi_c_string":
            # The escapes of `$'...'` could spell any word.
            return node.parent is not None and node.parent.type == "variable_assignment"
        case "heredoc_redirect":
            return _is_sound_heredoc(node, text)
        case "heredoc_body" | "heredoc_content" | "heredoc_start" | "heredoc_end":
            return True
        case "file_redirect" if len(node.children_by_field_name("destination")) > 1:
            return False  # To bash, the words after the first are arguments of the command.
        case "expansion" if "@P" in source:
            return False  # `${X@P}` expands the value as a prompt, which can run commands.
        case "command_substitution" if source.lstrip("$ \t").startswith("`") and re.search(r"[`\\#]", source[1:-1]):
            return False  # Bash first finds the closing backquote, and then parses the text inside a second time.
        case "string":
            return "\\\n" not in source
        case "word" if re.search(r"""[\s'";&|<>()]""", re.sub(r"\\.", "", source)):
            is_in_expansion = node.parent is not None and "expansion" in (node.parent.type, _grandparent(node))
            return is_in_expansion and not re.search(r"""[`'"(]""", source)
    if not node.children:
        hides_a_substitution = node.is_named and re.search(r"`|\$\(", re.sub(r"\\.", "", source))
        return not hides_a_substitution
    return all(_is_sound_gap(node, gap, is_inner=is_inner) for gap, is_inner in _gaps(node, text))


def _grandparent(node: Node) -> str | None:
    return node.parent.parent.type if node.parent and node.parent.parent else None


def _gaps(node: Node, text: str) -> Iterator[tuple[str, bool]]:
    """The text that is in none of the node's children, and whether each piece lies between two words."""
    children = node.children
    start, end = (0, len(text)) if node.type == "program" else (node.start_byte, node.end_byte)
    yield text[start : children[0].start_byte], False
    for left, right in pairwise(children):
        yield text[left.end_byte : right.start_byte], right.type not in _REDIRECTS
    yield text[children[-1].end_byte : end], False


def _is_sound_gap(node: Node, gap: str, *, is_inner: bool) -> bool:
    """Whether the text between two nodes is only the white space that bash would expect there."""
    blanks = gap.replace("\\\n", "")
    if node.type in ("concatenation", "variable_assignment"):
        return not gap
    if gap and not blanks:
        return False  # A line continuation with no space around it joins two words.
    if node.type in _ON_ONE_LINE or node.type in _REDIRECTS:
        if is_inner and node.type == "command" and not blanks:
            return False  # To bash, two words with no space between them are one.
        return not blanks.strip(" \t")
    return not blanks.strip(" \t\n")


def _is_sound_heredoc(node: Node, text: str) -> bool:
    """Whether the heredoc ends where bash would end it, and its body runs no command.

    The parser also ends a heredoc at a line that merely begins with the delimiter, and it misses commands in the body.
    """
    head, _, rest = _source(node, text).partition("\n")
    opening = re.match(r"""\d?<<(-?) *(['"]?)(\w+)\2(?=[ \t]|$)""", head)
    body = next((child for child in node.children if child.type in ("heredoc_body", "heredoc_end")), None)
    if not (opening and body) or node.children_by_field_name("argument") or head.endswith("\\"):
        return False
    strips_tabs, is_quoted, delimiter = opening.groups()
    head_end = node.start_byte + len(head)
    if any(child.start_byte < body.start_byte and child.end_byte > head_end for child in node.children):
        return False
    lines = [line.lstrip("\t") if strips_tabs else line for line in rest.split("\n")]
    ends_there = lines[-1] == delimiter and delimiter not in lines[:-1] and text[node.end_byte :][:1] in ("", "\n")
    may_run_a_command = not is_quoted and re.search(r"`|\$\(|\$\[|@P|\\\n", rest)
    return ends_there and not may_run_a_command


# Whether a line is plain


def _is_plain(node: Node, text: str) -> bool:
    if node.type == "command":
        has_inline_input = any(child.type in _REDIRECTS - {"file_redirect"} for child in node.children)
        return not has_inline_input and all(_is_plain_word(word, text) for word in _words(node))
    if node.type == "file_redirect":
        # If a redirection touches the word before it, as in `{X}>/dev/null`, bash may set a variable of that name.
        stands_apart = text[node.start_byte - 1 : node.start_byte] in (" ", "\t")
        return stands_apart and bool(_HARMLESS_REDIRECT.fullmatch(_source(node, text)))
    if node.type == "comment":
        return node.parent is not None and node.parent.type == "program"
    if node.type in _PLAIN_STRUCTURE:
        is_arithmetic = text.startswith(("((", "$(("), node.start_byte)
        return not is_arithmetic and all(
            child.type in (_PLAIN_STATEMENTS if child.is_named else _PLAIN_TOKENS) for child in node.children
        )
    return True  # Any other node is judged as a part of the node above it.


def _is_plain_word(word: Node, text: str) -> bool:
    source = _without(_SUBSTITUTIONS, word, text)
    sets_an_element = word.type == "variable_assignment" and not re.match(r"\w+=", source)
    return bool(_PLAIN_WORD.fullmatch(source)) and not (sets_an_element or source.startswith("#"))
