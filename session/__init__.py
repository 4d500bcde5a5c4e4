"""The pure core: everything that a session decides, with no I/O and nothing of Temporal.

A session is an append-only log of items. Its state is a fold of that log. Each step takes new inputs, the results of
finished work and the time, and appends items. The work to do next then follows from the state alone:

    inputs, events, time ──coordinator──▶ items ──State.apply──▶ state ──commands──▶ work, which ends in events

Read these five files first, in this order:

    coordinator.py   Decides what to append. It says when a turn starts and when an input is answered.
    log/items.py     Every kind of item.
    state.py         What each item does to the state.
    commands.py      The work that a state calls for, such as asking the model or running an operation.
    step_loop.py     Has each step recorded before anything acts on it, which is what makes replay safe.

Each folder holds one concern, and most have their part of the state in a `state.py`:

    inputs/      Reading inputs and controls, and deciding when they join the conversation.
    turns/       Starting a request to the model, and recovering from a provider's errors.
    context/     Building that request from the log, and compacting it.
    calls/       Tool calls, their approvals and their operations.
    settings/    Declaring settings, comparing restrictions, and resolving a configuration.
    budget/      What a tree of sessions has spent, and which requests it has room for.
    subagents/   Child sessions, and the messages between a parent and its children.
    hooks/       When the application's hooks are asked, and what follows from their decisions.
    log/         The items, and forks, gaps and imports.
    replay/      Past requests, and what another worker would have made of a recorded session.
    compat/      Opening what earlier releases stored.

`files.py` has the uploads, and the files that tools hand back.
`status.py`, `summary.py` and `signals.py` define what a session reports to others. `dawam.workflows` runs this core on
Temporal, and `tests/support/simulation.py` runs it without.
"""
