"""How a tree of sessions keeps to its budgets, `max_cost` and `max_tokens`.

What a request costs is known only when it ends, and many subagents have requests in flight at once. So:

1. A request starts only once the budget has room for it beside all the others in flight. It takes room for twice its
   estimate, since it may be larger than the last or be cut off and sent again. A subagent's takes at least as much as
   the largest that any has made. And it is taken to be large until a few others have shown what that turn comes to.
2. While any budget remains, one request may start if no other is in flight. So the tree can use all of its budget, and
   passes it by two requests at most.
3. A subagent lists the request that it wants to make in its bulletin, with those of its descendants that its own budget
   has room for. The session at the top reserves room, and its word comes back down in the terms.
4. A request leaves the bulletin in the same step in which its cost enters, so it is never counted twice or not at all.
5. A request that is cut off has no usage, and counts as its estimate.

Without a budget, none of these messages is sent.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from dawam.session.commands import pending_change
from dawam.session.context import sizes
from dawam.session.settings.fields import SettingsPatch
from dawam.session.settings.restrictions import Restrictions
from dawam.session.state import State
from dawam.session.subagents.protocol import PlannedRequest

from .spent import Estimate

BUDGETS = ("max_cost", "max_tokens")
RESERVED_ATTEMPTS = 2
_LARGE_INPUT = 100_000
_LARGE_OUTPUT = 8_000
"""The tokens of a large request."""
_ENOUGH_SAMPLES = 3


@dataclass(frozen=True)
class _Request:
    name: str
    planned: PlannedRequest
    overrides: SettingsPatch
    """They may have a tighter budget than the session's."""
    is_reserved: bool


def has_budget(state: State) -> bool:
    limits = state.settings.restrictions(state.overrides)
    return any(limits.get(name) for name in BUDGETS)


def shares_budget(state: State) -> bool:
    """Whether the session's requests need room in a budget of its parent's."""
    inherited = (state.settings.bounds, state.settings.tentative_bounds)
    return state.tree.answers_to_parent and any(bounds.get(name) for bounds in inherited for name in BUDGETS)


def budget_spent(state: State, overrides: SettingsPatch) -> str | None:
    limits, spent = state.settings.restrictions(overrides), state.budget.spent
    if (tokens := limits.get("max_tokens")) and spent.tokens >= tokens:
        return f"the session has used {spent.tokens} tokens of its {tokens}: raise max_tokens to go on"
    if (cost := limits.get("max_cost")) and spent.known_cost >= cost:
        return f"the session has cost ${spent.known_cost:.4f} of its ${cost:g}: raise max_cost to go on"
    return None


def estimate(state: State) -> Estimate:
    """Of the request in flight, or else the next: what the last one came to, and what the context has gained since."""
    size = state.context.tokens + state.context.unsent_tokens
    if last := state.budget.last_request:
        return last + _priced(state, max(size - last.tokens, 0))
    return _priced(state, size + _prompt_tokens(state))


def awaits_room(state: State) -> bool:
    """Whether the session's next request must wait. With a budget that is spent, it has nothing to wait for."""
    own = _own_request(state) if has_budget(state) else None
    if own is None or own.is_reserved or budget_spent(state, state.overrides):
        return False
    return shares_budget(state) or own not in _with_room(state)


def to_reserve(state: State) -> dict[str, tuple[str, ...]]:
    """For each call under which a further request has room: all of its requests that have."""
    if not _requests_of_children(state):
        return {}
    with_room = _with_room(state)
    changed = by_call(one.name for one in with_room if not one.is_reserved)
    return {call_id: names for call_id, names in by_call(one.name for one in with_room).items() if call_id in changed}


def by_call(names: Iterable[str]) -> dict[str, tuple[str, ...]]:
    """The names of descendants' requests, by the call of this session that leads to each."""
    grouped: dict[str, tuple[str, ...]] = {}
    for name in names:
        call_id, _, below = name.partition("/")
        if below:
            grouped[call_id] = (*grouped.get(call_id, ()), name)
    return grouped


def for_parent(state: State) -> dict[str, PlannedRequest]:
    return {one.name: one.planned for one in _with_room(state)} if shares_budget(state) else {}


def _with_room(state: State) -> list[_Request]:
    """The requests that have room already, and then as many of the waiting ones as fit."""
    requests = [*filter(None, [_own_request(state)]), *_requests_of_children(state)]
    chosen = [one for one in requests if one.is_reserved]
    total = sum((_room_for(state, one) for one in chosen), Estimate())
    for one in [one for one in requests if not one.is_reserved]:
        needed = total + _room_for(state, one)
        fits = _fits(state, needed, state.settings.restrictions(one.overrides))
        if fits or not (chosen or budget_spent(state, one.overrides)):
            chosen.append(one)
            total = needed
    return chosen


def _own_request(state: State) -> _Request | None:
    is_due = state.configuration and (state.wants_turn or state.context.compaction) and state.reads_inputs
    if not (state.turns.current or (is_due and not pending_change(state))):
        return None
    name = str(state.turns.current.number if state.turns.current else state.turns.count + 1)
    planned = PlannedRequest(
        estimate=estimate(state),
        if_large=_priced(state, _LARGE_INPUT, _LARGE_OUTPUT) if state.tree.answers_to_parent else None,
        started=True if state.turns.current and name not in state.budget.reserved else None,
    )
    return _Request(name, planned, state.overrides, bool(state.turns.current) or name in state.budget.reserved)


def _requests_of_children(state: State) -> list[_Request]:
    requests, reserved = [], set(state.budget.reserved)
    for call_id, call in state.calls.open.items():
        bulletin = call.child.bulletin if call.child and not call.ended else None
        for below, planned in ((bulletin and bulletin.requests) or {}).items():
            name = f"{call_id}/{below}"
            requests.append(_Request(name, planned, call.overrides, bool(planned.started) or name in reserved))
    return requests


def _room_for(state: State, request: _Request) -> Estimate:
    room, sizes = request.planned.estimate * RESERVED_ATTEMPTS, state.budget.request_sizes
    if request.planned.if_large is None:
        return room
    room = room.or_more(sizes.largest * RESERVED_ATTEMPTS)
    if sizes.samples(request.name) >= _ENOUGH_SAMPLES:
        return room
    return room.or_more(request.planned.if_large).or_more(
        state.budget.last_request and state.budget.last_request * RESERVED_ATTEMPTS
    )


def _fits(state: State, needed: Estimate, limits: Restrictions) -> bool:
    tokens, cost = limits.get("max_tokens"), limits.get("max_cost")
    has_tokens = not tokens or state.budget.spent.tokens + needed.tokens <= tokens
    return has_tokens and (not cost or state.budget.spent.known_cost + needed.cost <= cost)


def _prompt_tokens(state: State) -> int:
    if not (configuration := state.configuration):
        return 0
    return sizes.tokens(configuration.system + "".join(tool.to_json().decode() for tool in configuration.tools))


def _priced(state: State, input_tokens: int, output_tokens: int = 0) -> Estimate:
    price = state.configuration and state.configuration.price
    cost = (input_tokens * price.input + output_tokens * price.output) / 1e6 if price else 0
    return Estimate(tokens=input_tokens + output_tokens, cost=cost)
