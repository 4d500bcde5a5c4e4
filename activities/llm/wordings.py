"""Patterns that say what providers' errors mean. This file is data, and `failures.py` applies it.

The list need not be complete. An unlisted error is classified by its status, and the session tries every step of its
recovery on it. So a row about content only saves requests. But a wrong `setup` row keeps a session from recovering, so
keep those rows narrow.
"""

import re
from dataclasses import dataclass

from dawam.session.turns.asking import Cause, Kind

from .wire import Stop


@dataclass(frozen=True)
class Wording:
    kind: Kind
    cause: Cause | None
    patterns: tuple[str, ...]
    """Regular expressions, of which one must match. They ignore case, and see a line of codes and then the message."""
    unless: str | None = None
    """A regular expression that must not match."""
    status: int | None = None
    """If set, the row applies only under this HTTP status."""
    unless_delayed: bool = False
    """The row does not apply if the provider says when to retry, since that limit is worth waiting for."""

    def fits(self, text: str, status: int | None, delayed: bool) -> bool:
        if self.status not in (None, status) or (delayed and self.unless_delayed):
            return False
        if self.unless and re.search(self.unless, text, re.IGNORECASE):
            return False
        return any(re.search(pattern, text, re.IGNORECASE | re.MULTILINE) for pattern in self.patterns)


_KEY = (
    r"authentication_error|permission_(error|denied)|api_key_invalid|account_deactivated|data_residency_mismatch",
    r"(invalid|incorrect|missing|expired|no)[ _](x-)?api[ _-]?key|api[ _-]?key (is |has )?(not valid|invalid|expired)",
    r"location is not supported|unsupported_country|organization (must be verified|has been disabled)",
    r"^forbidden$|access denied|not (authorized|allowed to (use|access))|(do|does) not have (access|permission)",
)
_QUOTA_CODES = (
    r"insufficient_quota|billing_|credit_balance|spend_limit|usage_limit|budget_exceeded|exceeded_current_quota",
    r"quotaId\W+[\w-]*PerDay",  # Gemini names a short delay even when the quota is the day's.
)
_QUOTA_WORDS = (
    r"credit balance|(usage|spend|spending) limit|insufficient (balance|credit|funds|quota)|out of credits",
    r"\bper[ -]day\b|(daily|monthly) (quota|limit)|budget has been exceeded",
)
_MODEL = (
    r"model_not_(found|supported)|model_decommissioned|invalid_model|DeploymentNotFound|not a valid model",
    r"\b(unknown|invalid|unsupported|no such|no) models?\b(?! (input|request|message|content))",
    r"\bmodels?\b\S*( \S+)? (is |was )?(not found|(does ?)?not exist|doesn't exist|has been (decommissioned|retired))",
    r"^model: \S+$",  # Anthropic's whole message.
)
_ADDRESS = (
    r"^(404:? )?(page |resource |route |file )?not found\.?$|^the provider gave no reason$",
    r"(no such|unknown|invalid|unrecognized) (request )?(path|route|url|endpoint)|cannot POST|route .{0,80}not found",
    r"no endpoints found (for|matching|that support tool)",  # OpenRouter
)
OUTPUT_LIMIT = r"max_(?:completion_|output_|new_)?tokens|maxOutputTokens"
_PARAMETER = (
    OUTPUT_LIMIT,
    r"budget_tokens|temperature|top_[pk]\b|stream_options",
    r"reasoning[_.]effort|output_config|thinking\.type|adaptive thinking|effort (level|param)|tool_choice",
    r"(does not|doesn't) support (tools|thinking|function calling)|invalid_function_parameters|--jinja",
    r"enable-auto-tool-choice|anthropic-version|prompt_cache_key",
)
_NAMES_THE_PROMPT = r"\bprompt\b|messages|\binputs?\W+(tokens?|length)|context_length_exceeded|got -\d"
_BEYOND_RATE = (r"request too large|tokens must be reduced",)
_BUSY = (
    r"rate[ _-]?limit|too many requests|throttl|overloaded|please wait|per min|resource_exhausted",
    r"(at|over) capacity|high demand|(service|temporarily|flex)[ _]unavailable|(server|service) (is )?(too )?busy",
    r"connection_failed|request_timeout|vector_store_timeout|network_error|insufficient_system_resource",
    r"^(bad gateway|gateway time-?out)$|slow down",
)
_OVERFLOW = (
    r"context_length_exceeded|exceed_context_size_error|request_too_large|model_max_prompt_tokens_exceeded",
    r"(prompt|input|conversation|context) (is )?too (long|large)|reduce the length of the messages",
    r"maximum (context|prompt) length|configured context size|input token count|prompt token count",
    r"(exceed\w*|(greater|longer|larger) than) (\S+ ){0,3}context[ _](size|window|length|limit)",
    r"context[ _]?(size|window|length|limit)[ _]?(has been |is |was )?(exceed|overflow)",  # MiniMax, LiteLLM
    r"exceeded model token limit|token limit exceeded|too many (input )?tokens",  # Kimi
    r"(prompt|input)( length)? exceeds (the )?max|maximum allowed input length",  # z.ai, Poolside
    r"range of input length should be",  # DashScope
    r"inputs?\W+tokens \+|max_tokens must be at least 1, got -",  # The prompt leaves no room for a reply.
)
_CALL = (
    r"tool_use_failed|failed to call a function|tool call validation failed|output_parse_failed",  # Groq
    r"malformed_function_call|error parsing tool call|failed to parse tool call",  # Gemini, Ollama, llama.cpp
)
_REASONING = (
    r"encrypted[ _]content|\brs_\w+|\Wreasoning\W+(item|is unsupported)|of type \Wreasoning",
    r"bound to a different conversation|thinking\W+blocks?\b|redacted_thinking|invalid \W?signature",
    r"thought[ _]?signature|reasoning_(content|details)",
    r"tool call id was|tool_use\.id: |(tool_calls\[\d+\]\.|call_)id\W+string too long",  # Ids go with the reasoning.
)
_IMAGE = r"(?<![a-z/-])(images?|vision|multi-?modal)(?![a-z-])"
_COMPLAINT = r"support|invalid|unknown|exceed|too[ _](large|small|many)|at most|not[ _]|cannot|unable|missing|violation"
_IMAGES = (
    rf"{_IMAGE}.{{0,80}}({_COMPLAINT})|({_COMPLAINT}).{{0,80}}{_IMAGE}",
    r"image_parse_error|empty_image_file|failed_to_download_image|content must be a string",
)
_DOCUMENT = (
    r"(?<![a-z-])(pdfs?|documents?|input_file|file_data|file (input|content|part|type)s?)(?![a-z-])|['`]file['`]"
)
_DOCUMENTS = (
    rf"({_DOCUMENT}).{{0,80}}({_COMPLAINT}|protected)|({_COMPLAINT}|maximum).{{0,80}}({_DOCUMENT})",
    r"(part type|invalid value): file\b|file must have a file_id|file you uploaded is badly formatted",
)
_ORDER = (
    r"unexpected role|expected last role|roles? must alternate|must alternate between|alternating (\w+ )?roles",
    r"(successive|consecutive) (\S+ ){0,3}(messages|roles|turns)|should alternate|invalid_request_message_order",
    r"(call|response) turn comes immediately after|role \W?\w+\W? (must|cannot) (follow|be followed|be a response)",
)
_REFUSED = (r"\A.*(invalid_|unsupported_|bad_?request|not_found|policy|content_filter)",)

WORDINGS = (
    # These errors quote the model's call, which may hold any of the words below.
    Wording("permanent", "call", _CALL),
    Wording("permanent", "setup", _KEY + _QUOTA_CODES + _MODEL),
    # One request is larger than a minute's allowance, so no wait can help.
    Wording("overflow", None, _BEYOND_RATE),
    Wording("permanent", "setup", _QUOTA_WORDS, unless_delayed=True),
    Wording("transient", None, _BUSY),
    Wording("transient", "doubtful", ("",), status=429, unless_delayed=True),
    Wording("transient", None, ("",), status=429),
    Wording("permanent", "doubtful", _PARAMETER, unless=_NAMES_THE_PROMPT),
    Wording("overflow", None, _OVERFLOW),
    Wording("permanent", "reasoning", _REASONING),
    Wording("permanent", "documents", _DOCUMENTS, unless=r"(?<![a-z])image(_url)?\W* (is|are|exceeds|inputs?|does)\b"),
    Wording("permanent", "images", _IMAGES),
    Wording("permanent", "order", _ORDER),
    Wording("permanent", "setup", _ADDRESS, status=404),
)
"""The first row that fits decides."""

REFUSED_IN_STREAM = Wording("permanent", "content", _REFUSED)
"""An error inside a stream may have no status. These codes stand for a 400."""

STATUSES: dict[int, tuple[Kind, Cause | None]] = {
    **dict.fromkeys((401, 402, 405, 407, 410, 421, 426), ("permanent", "setup")),
    403: ("permanent", "doubtful"),  # Moderation and firewalls use this status too.
    **dict.fromkeys((502, 504), ("transient", "doubtful")),
    **dict.fromkeys((408, 409), ("transient", None)),
    413: ("overflow", "content"),
    # llama.cpp and gateways answer 500 when a chat template rejects the messages.
    500: ("transient", "content"),
    501: ("permanent", "content"),  # vLLM's answer to a kind of content that it does not know.
}
"""What an error means if no wording fits. Any other 4xx may be due to the content, and any other 5xx is an outage."""

DELAY = re.compile(r"(?:retryDelay\W+|(?:retry|try again) in )((?:\d{1,9}(?:\.\d+)?(?:ms|[hms])){1,3})\b")
"""A wait that an error's body asks for, such as `45.8s` or `7m12s`."""

ROOM_FOR_OUTPUT = (
    r"exceed context limit: (?P<prompt>\d{1,9}) \+ \d+ > (?P<window>\d{1,9})",  # Anthropic
    r"context length is (?P<window>\d{1,9}) tokens.{0,60}?\b(?P<prompt>\d{1,9}) (input tokens|in the messages)",  # vLLM
)
"""Errors that say the prompt and the output limit together exceed the context window."""

UNKNOWN_FIELD = Wording(
    "permanent",
    "doubtful",
    (
        r"extra_forbidden|extra (input|field|param|key|arg)|additional ?propert|unknown|unrecogni[sz]ed|unexpected",
        r"unsupported|(not|n't) (\w+ )?(support|permit|allow|accept|recogni[sz]e|expect)|forbidden|disallowed",
        r"invalid (request )?(field|param|argument|key|propert)|not a valid (field|param|argument)|no such|cannot find",
    ),
    unless=r"(unsupported|invalid|unknown)[ _](value|variant)|(supported|valid) values|one of|too large|signature",
)
"""The server does not know a field, as opposed to refusing its value."""

OPTIONAL_FIELDS = {
    "max_completion_tokens": r"max_completion_tokens",
    "max_tokens": r"\bmax_tokens",
    "stream_options": r"stream_options|include_usage",
    "reasoning_effort": r"reasoning_effort",
    "cache_control": r"cache_control",
    "reasoning_content": r"reasoning_content",
    "reasoning_details": r"reasoning_details",
    "reasoning": r"""(['"`.]|: )reasoning\b""",
    "extra_content": r"extra_content",
}
"""The fields of Chat Completions that a request can go without or rename, and how an error names each."""

MOST_OUTPUT = re.compile(r"max_tokens(?:: \d+ >| is \[1,|\W* must be (?:<=|less than or equal to)) \W?(\d{1,9})")
"""An error that says the output limit is above the model's maximum, and gives that maximum."""

PROXY_REFUSAL = re.compile(r"^407 |Invalid username/password|from proxy server, but got")
"""httpx's messages for a proxy that refuses the credentials."""

FAILED_FINISHES = (
    "error",
    "abort",
    "network_error",
    "insufficient_system_resource",
    "malformed_function_call",
    "model_context_window_exceeded",
)
"""A finish reason in Chat Completions is an error if its last word is one of these."""

FINISHES: dict[str, Stop] = {
    **dict.fromkeys(("length", "max_tokens", "max_output_tokens", "max_new_tokens", "model_length"), "length"),
    **dict.fromkeys(("content_filter", "refusal", "sensitive", "safety", "recitation"), "refusal"),
    **dict.fromkeys(("blocklist", "prohibited_content", "spii", "guardrail_intervened"), "refusal"),
}
"""The finish reasons in Chat Completions that mean the reply is incomplete."""
