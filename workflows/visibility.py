"""What a run tells Temporal's visibility: its summary as a memo, and the search attributes by which it is found.

A memo needs no registration. An attribute does, and a command that names one which is not registered fails its
workflow task. So such a command is only made in the task in which a local activity has allowed it. If that task fails,
the answer is lost with it, and the next attempt asks again: see `activities/search_attributes.py`.
"""

import hashlib
import json
import re
from typing import Any

from temporalio import workflow
from temporalio.common import SearchAttributeKey, SearchAttributePair, TypedSearchAttributes

from dawam.session.state import State
from dawam.session.summary import Summary

from .payloads import Activity
from .scheduling import run_local

SUMMARY = "summary"
LABELS = SearchAttributeKey.for_keyword_list("DawamLabels")
STATE = SearchAttributeKey.for_keyword("DawamState")
HELD = SearchAttributeKey.for_bool("DawamHeld")
PARENT = SearchAttributeKey.for_keyword("DawamParent")
TYPES = {LABELS.name: "KeywordList", STATE.name: "Keyword", HELD.name: "Bool", PARENT.name: "Keyword"}
"""The type of each attribute, as the `temporal` command names it."""
FAILED = "dawam:failed"
"""It is in `DawamLabels` while the summary has a failure, since every deployment would have to register a new
attribute. No label's term can equal it."""

_PATCHES = SearchAttributeKey.for_keyword_list("TemporalChangeVersion")
_TERM_BYTES = 120
"""All of a session's labels must fit the 2 KB that Temporal allows one attribute."""


def term(key: str, value: str) -> str:
    """A label as `DawamLabels` holds it: `key=value` if that is plain and short, and otherwise a digest.

    Each of Temporal's databases reads quotes and backslashes in its own way, so no term has any.
    """
    plain = f"{key}={value}"
    is_plain = "=" not in key and re.fullmatch(r"[\w .:/@+=-]+", plain) and len(json.dumps(plain)) <= _TERM_BYTES
    return plain if is_plain else hashlib.sha256(json.dumps([key, value]).encode()).hexdigest()[:32]


def publish(state: State, *, with_attributes: bool) -> None:
    summary = Summary.of(workflow.info().workflow_id, state)
    workflow.upsert_memo({SUMMARY: summary})
    if with_attributes:
        terms = [term(*label) for label in summary.labels.items()]
        workflow.upsert_search_attributes(
            [
                LABELS.value_set([*terms, FAILED] if summary.failure else terms),
                STATE.value_set(summary.state),
                # A child's held calls are answered at its root.
                HELD.value_set(bool(summary.held) and not state.tree.answers_to_parent),
                *([PARENT.value_set(summary.parent)] if summary.parent else []),
            ]
        )


async def for_next_run(*, is_closed: bool) -> TypedSearchAttributes | None:
    """The search attributes to start the next run with. None means that it keeps all of this run's."""
    present = workflow.info().typed_search_attributes
    if not present.get(STATE):
        return None
    # A closed session seldom has a next run, so skip the check and drop the attributes.
    if not is_closed and await run_local(Activity.PROBE, None, bool, "check the search attributes"):
        return None
    others: list[SearchAttributePair[Any]] = [one for one in present if one.key.name not in (*TYPES, _PATCHES.name)]
    # Always name one of Temporal's own attributes, since the SDK treats an empty list as None.
    return TypedSearchAttributes([*others, SearchAttributePair(_PATCHES, present.get(_PATCHES) or [])])
