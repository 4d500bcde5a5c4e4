"""`dawam.Worker`, which puts the parts in workers/ together. `python worker.py` is the same as `dawam worker`."""

import asyncio
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import AsyncExitStack
from functools import partial
from typing import Any, Self

from temporalio.worker import WorkerDeploymentConfig

from dawam.activities import search_attributes
from dawam.activities.background import in_background
from dawam.activities.hooks.base import Hooks
from dawam.activities.llm.base import Adapter
from dawam.activities.operations.base import ErrorHook, OperationManager
from dawam.activities.orphans.cleanup import Orphans
from dawam.activities.orphans.records import RUNNING
from dawam.activities.tools.bash.supervisor.supervising import raise_file_limit
from dawam.client.client import Client
from dawam.client.connection import keyring_of
from dawam.client.expiring import expiring
from dawam.client.presence import announced
from dawam.session.context.builder import ContextBuilder, build_context
from dawam.session.settings.fields import Policy, Settings
from dawam.tools import Agent, Tool
from dawam.workers import polling
from dawam.workers.activities import session_activities
from dawam.workers.draining import Drain
from dawam.workers.host import choose_claims, host_activities, open_host, show_presence
from dawam.workers.kind import WorkerKind
from dawam.workers.requests import Requests
from dawam.workers.setup import Options, Setup
from dawam.workers.setup import Role as Role
from dawam.workers.signals import stop_request
from dawam.workers.takeover import ActivityTracker, take_over_from_dead_workers
from dawam.workers.versioning import QueueVersioning
from dawam.workflows.events import EventDelivery
from dawam.workflows.interceptor import SessionInterceptor
from dawam.workflows.payloads import host_queue
from dawam.workflows.relay import Relay
from dawam.workflows.session import Session


class Worker:
    """Runs the sessions of a task queue: `async with Worker(client): ...`, or `await Worker(client).run()`.

    A wrong option raises UsageError. The sandbox's network and folders, MCP servers and timeouts come from the client's
    `Config`. See docs/python.md.

    Args:
        task_queue: The queue to poll. By default it is the client's.
        workspace: Sessions work in this folder, or below it.
        role: `sessions` runs the workflows and asks the model, `operations` runs the tools, and `all` does both.
        tools: Your own tools. If there are any, the built-in ones are not offered by default.
        expose: The names or globs of the tools that are offered to the model.
        policy: Permission rules, such as `{"Bash(git push*)": "ask"}`.
        defaults: The settings for sessions that give none of their own.
        adapters: Your own model providers, by the prefix of the model's name.
        context_builder: Replaces the function that builds the model's context.
        operation_manager: Is given the local operation manager, and returns the manager to use.
        agents: The subagents to which the model can hand a task.
        on_tool_error: Is called when one of your tools raises an unexpected exception.
        allow: Rules for the calls that run in spite of an `ask`.
        prices: The prices of your own models, by `PROVIDER:NAME`.
        sandbox: False runs commands with your rights, and True lets no command leave the sandbox.
        hooks: Your own code inside each session's loop. See docs/hooks.md.
        max_requests: How many requests to the model may be in flight at once. The rest wait, by `fairness_key`.
    """

    _kind = WorkerKind()
    """Dawam's own subclasses replace this, before `__init__` runs. It is all that sets their behaviour apart."""

    def __init__(
        self,
        client: Client,
        *,
        task_queue: str | None = None,
        workspace: str | os.PathLike[str] = ".",
        role: Role = "all",
        tools: Sequence[Tool] = (),
        expose: Sequence[str] | None = None,
        policy: Mapping[str, Policy] | None = None,
        defaults: Settings | None = None,
        adapters: Mapping[str, Adapter] = {},
        context_builder: ContextBuilder = build_context,
        operation_manager: Callable[[OperationManager], OperationManager] | None = None,
        agents: Sequence[Agent] = (),
        on_tool_error: ErrorHook | None = None,
        allow: Sequence[str] | None = None,
        prices: Mapping[str, Mapping[str, float]] = {},
        sandbox: bool | None = None,
        hooks: Hooks | None = None,
        max_requests: int | None = None,
    ) -> None:
        options = Options(
            task_queue=task_queue,
            workspace=workspace,
            role=role,
            tools=tools,
            expose=expose,
            policy=policy,
            defaults=defaults,
            adapters=adapters,
            context_builder=context_builder,
            operation_manager=operation_manager,
            agents=agents,
            on_tool_error=on_tool_error,
            allow=allow,
            prices=prices,
            sandbox=sandbox,
            hooks=hooks,
        )
        self._setup = Setup(client, self._kind, options)
        self._requests = Requests(self._setup, max_requests)
        self._stack = AsyncExitStack()
        self._is_ready = False

    @property
    def is_ready(self) -> bool:
        """Whether the worker polls for work: it has started, and has not begun to stop."""
        return self._is_ready

    async def run(self) -> None:
        """Serve until SIGTERM, and then return, or until cancelled.

        Commands are then left running for the next worker, and other work gets `shutdown_timeout` to finish. A second
        SIGTERM kills the process. If the program has its own handler for SIGTERM, that stays, and should cancel this.
        """
        with stop_request() as requested:
            async with self:
                await requested.wait()

    async def __aenter__(self) -> Self:
        setup = self._setup
        config, connection = setup.config, setup.connection
        setup.check_at_start()
        raise_file_limit()
        async with AsyncExitStack() as stack:
            identity, lock = stack.enter_context(announced(config, setup.queue, whole_queue=not setup.kind.is_local))
            takeover = asyncio.create_task(take_over_from_dead_workers(connection))
            stack.callback(takeover.cancel)

            orphans = Orphans(connection.temporal, connection.logs, config.folder(RUNNING), keyring_of(config))
            host = None if setup.role == "sessions" else await open_host(setup, stack, orphans)
            await stack.enter_async_context(orphans.working())

            drain = Drain(connection.temporal)
            stack.callback(drain.end)
            tracker = ActivityTracker(connection, lock, drain.note_step)
            interceptors = [
                *setup.kind.interceptors,
                tracker,
                SessionInterceptor(setup.registry, config.worker_timeout),
                self._requests,
            ]
            make_worker = partial(polling.temporal_worker, setup, identity, interceptors)
            activities = host_activities(host)
            workflows: list[type] = []
            shared_activities = activities
            if setup.role != "operations":
                await search_attributes.register(connection.temporal)
                workflows = [Session, Relay, EventDelivery]
                shared_activities = [*activities, *session_activities(setup, stack, orphans, host)]
            await choose_claims(setup, stack)

            start = await stack.enter_async_context(polling.running())
            if host:
                # A host also has a queue of its own, by which a session reaches the disk that holds its workspace.
                start(make_worker(host_queue(setup.queue, host.id), activities))

            def poll_shared_queue(deployment: WorkerDeploymentConfig | None) -> None:
                start(make_worker(setup.queue, shared_activities, workflows, deployment, drain))

            def poll_requests() -> None:
                queue, limit = self._requests.queue, self._requests.limit
                start(make_worker(queue, shared_activities, drain=drain, activity_slots=limit))

            if workflows:
                await stack.enter_async_context(in_background(self._requests.poll_if_used(poll_requests)))
            versioning = QueueVersioning(setup, poll_shared_queue, tracker.has_worked)
            await stack.enter_async_context(versioning.polling())
            if not setup.kind.is_local:
                stack.push_async_callback(drain.begin)
            await show_presence(setup, stack, host)
            await stack.enter_async_context(expiring(connection))
            self._stack = stack.pop_all()
        self._is_ready = True
        return self

    async def __aexit__(self, *error: Any) -> None:
        self._is_ready = False
        await self._stack.__aexit__(*error)


if __name__ == "__main__":
    import sys

    from dawam.frontends.cli.main import main

    main(["worker", *sys.argv[1:]])
