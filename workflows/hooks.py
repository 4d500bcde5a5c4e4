"""Carries out the commands that ask hooks. `session/hooks/reviews.py` says when they are wanted."""

from dawam.session.commands import (
    CommandResult,
    Decisions,
    Failure,
    FetchInstructions,
    HookCommand,
    Instructions,
    ReviewCalls,
    ReviewedResult,
    ReviewInput,
    ReviewResult,
)
from dawam.session.hooks.asking import request_for
from dawam.session.step_loop import StepLoop

from .payloads import Activity
from .scheduling import run_activity

_ACTIVITIES: dict[type, tuple[str, object, str]] = {
    ReviewInput: (Activity.REVIEW, Decisions, "on_input"),
    ReviewCalls: (Activity.REVIEW, Decisions, "before_call"),
    ReviewResult: (Activity.REVIEW_RESULT, ReviewedResult, "after_call"),
    FetchInstructions: (Activity.INSTRUCTIONS, Instructions | Failure, "instructions"),
}


async def ask_hooks(step_loop: StepLoop, command: HookCommand) -> CommandResult:
    request = request_for(command, step_loop.state, step_loop.session, step_loop.under_review)
    name, result_type, summary = _ACTIVITIES[type(command)]
    result: CommandResult = await run_activity(name, request, result_type, summary)
    return result
