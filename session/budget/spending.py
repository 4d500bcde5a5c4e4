"""How a tree of sessions keeps to its budgets, `max_cost` and `max_tokens`.

The cost of a request is known only when it ends, and many subagents have requests in flight at once. If each only
checked that some budget was left, twenty of them could start together on the last cent. So a request must first reserve
room for its estimated cost, and one session at the top keeps all the reservations:

1. A request starts only once the budget has room for it beside all the others in flight. It takes room for twice its
   estimate, since it may be larger than the last request, or be cut off and sent again.
2. A subagent's estimate is poor, because it knows little of its task at first. So its request takes at least the room
   of the largest that any subagent has made. It is also assumed to be large, until a few other subagents have finished
   the turn of the same number.
3. While any budget remains, one request may start if no other is in flight. So the tree can use all of its budget, and
   exceeds it by two requests at most.
4. A subagent lists the request that it wants to make in its bulletin, with those of its descendants that its own budget
   has room for. The session at the top reserves room, and the reservation comes back down in the child limits.
5. A request leaves the bulletin in the same step in which its cost enters it. So it is always counted exactly once.
6. A request that is cut off reports no usage, and counts as its estimate.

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
"""The input and output tokens of a request that is assumed to be large."""
_ENOUGH_SAMPLES = 3


@dataclass(frozen=True)
class _Request:
    name: str
    """The turn's number. For a descendant's request, the path of the call that leads to it comes first."""
    planned: PlannedRequest
    overrides: SettingsPatch
    """The overrides of its input, which may have a tighter budget than the session's."""
    is_reserved: bool


def has_budget(state: State) -> bool:
    limits = state.settings.restrictions(state.overrides)
    return any(limits.get(name) for name in BUDGETS)


def shares_budget(state: State) -> bool:
    """Whether the session's requests need room in a budget of its parent's."""
    inherited = (state.settings.bounds, state.settings.tentative_bounds)
    return state.tree.answers_to_parent and any(bounds.get(name) for bounds in inherited for name in BUDGETS)


def budget_spent(state: State, overrides: SettingsPatch) -> str | None:
    """A message that names the budget that is used up, if one is."""
    limits, spent = state.settings.restrictions(overrides), state.budget.spent
    if (tokens := limits.get("max_tokens")) and spent.tokens >= tokens:
        return f"the session has used {spent.tokens} tokens of its {tokens}: raise max_tokens to go on"
    if (cost := limits.get("max_cost")) and spent.known_cost >= cost:
        return f"the session has cost ${spent.known_cost:.4f} of its ${cost:g}: raise max_cost to go on"
    return None


def estimate(state: State) -> Estimate:
    """Estimate the request in flight, or else the next: the last one's cost, plus what the context has gained since."""
    size = state.context.tokens + state.context.unsent_tokens
    if last := state.budget.last_request:
        return last + _priced(state, max(size - last.tokens, 0))
    return _priced(state, size + _prompt_tokens(state))


def awaits_room(state: State) -> bool:
    """Whether the session's next request must wait for room. If the budget is spent, no room will come to wait for."""
    if not has_budget(state):
        return False
    own = _own_request(state)
    if own is None or own.is_reserved or budget_spent(state, state.overrides):
        return False
    return shares_budget(state) or own not in _with_room(state, _requests_of_children(state))


def to_reserve(state: State) -> dict[str, tuple[str, ...]]:
    """The reservations to record: for each call that gains one, the names of all its requests that have room."""
    of_children = _requests_of_children(state)
    if not of_children:
        return {}
    with_room = _with_room(state, of_children)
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
    """The requests to list in this session's bulletin."""
    if not shares_budget(state):
        return {}
    return {one.name: one.planned for one in _with_room(state, _requests_of_children(state))}


def _with_room(state: State, of_children: list[_Request]) -> list[_Request]:
    """Of the session's own request and its children's: those that are reserved, then as many others as fit."""
    own = _own_request(state)
    requests = [own, *of_children] if own else of_children
    chosen = [one for one in requests if one.is_reserved]
    total = sum((_room_for(state, one) for one in chosen), Estimate())
    for one in requests:
        if one.is_reserved:
            continue
        needed = total + _room_for(state, one)
        may_go_alone = not chosen and not budget_spent(state, one.overrides)
        if may_go_alone or _fits(state, needed, state.settings.restrictions(one.overrides)):
            chosen.append(one)
            total = needed
    return chosen


def _own_request(state: State) -> _Request | None:
    """The session's request that is in flight or is due."""
    current = state.turns.current
    is_due = state.configuration and (state.wants_turn or state.context.compaction) and state.reads_inputs
    if not current and (not is_due or pending_change(state)):
        return None
    name = str(current.number if current else state.turns.count + 1)
    has_reservation = name in state.budget.reserved
    planned = PlannedRequest(
        estimate=estimate(state),
        if_large=_priced(state, _LARGE_INPUT, _LARGE_OUTPUT) if state.tree.answers_to_parent else None,
        started=True if current and not has_reservation else None,
    )
    return _Request(name, planned, state.overrides, is_reserved=bool(current) or has_reservation)


def _requests_of_children(state: State) -> list[_Request]:
    requests = []
    reserved = set(state.budget.reserved)
    for call_id, call in state.calls.open.items():
        if not (call.child and call.child.bulletin) or call.ended:
            continue
        for below, planned in (call.child.bulletin.requests or {}).items():
            name = f"{call_id}/{below}"
            requests.append(_Request(name, planned, call.overrides, bool(planned.started) or name in reserved))
    return requests


def _room_for(state: State, request: _Request) -> Estimate:
    room = request.planned.estimate * RESERVED_ATTEMPTS
    is_of_subagent = request.planned.if_large is not None
    if not is_of_subagent:
        return room
    known_sizes = state.budget.request_sizes
    room = room.or_more(known_sizes.largest * RESERVED_ATTEMPTS)
    if known_sizes.samples(request.name) >= _ENOUGH_SAMPLES:
        return room
    if last := state.budget.last_request:
        room = room.or_more(last * RESERVED_ATTEMPTS)
    return room.or_more(request.planned.if_large)


def _fits(state: State, needed: Estimate, limits: Restrictions) -> bool:
    spent = state.budget.spent
    if (tokens := limits.get("max_tokens")) and spent.tokens + needed.tokens > tokens:
        return False
    cost = limits.get("max_cost")
    return not cost or spent.known_cost + needed.cost <= cost


def _prompt_tokens(state: State) -> int:
    if not (configuration := state.configuration):
        return 0
    return sizes.tokens(configuration.system + "".join(tool.to_json().decode() for tool in configuration.tools))


def _priced(state: State, input_tokens: int, output_tokens: int = 0) -> Estimate:
    price = state.configuration.price if state.configuration else None
    cost = (input_tokens * price.input + output_tokens * price.output) / 1e6 if price else 0
    return Estimate(tokens=input_tokens + output_tokens, cost=cost)
