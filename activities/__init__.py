"""All of a worker's I/O. The workflow decides what happens, and the activities here do it.

The activities:

    log/                  Writing the session's log: Open, Register, Record, Seal, Rewind and Prefetch.
    configure.py          Resolving a session's settings.
    llm/                  Asking the model.
    hooks/                Calling the application's hooks.
    output_schema/        Checking an answer against its schema.
    operations/           Running tool calls on a host, each at most once.
    find_child.py         Finding the status of a subagent.
    search_attributes.py  Checking whether the workflow may set search attributes.

What operations use:

    tools/                The executors of the built-in tools and of Python functions.
    mcp/                  Connections to MCP servers.
    sandbox/              Confining commands.
    workspace/            Reading a workspace's instructions, skills, agents and rules, and putting uploads there.

Shared by all of them:

    orphans/              Ending the work that a terminated or deleted workflow has left behind.
    heartbeat.py          Heartbeats.
    credentials.py        Keeping secrets out of commands, history and logs.
    spans.py              OpenTelemetry spans.
    programs.py           Finding and fetching the programs that Dawam runs.
    background.py         Running a task for the duration of a block.
"""
