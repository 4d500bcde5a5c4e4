"""Running commands: Bash, BashOutput and BashInput.

A command runs under a supervisor (see `supervisor/`), which is a process that outlives the worker. Its state is in
files beside the operation's claim, and not in any worker's memory. So any worker on the host can read from, type into
or cancel a command that another one started.

    output/ID.txt   the command's output, up to a limit
    ID.latest       the newest output, once that file is full
    ID.report       how the command ended
    ID.seen         how many bytes of output the model has been shown
    ID.early        the call's first result, if the command continues in the background
    ID.tty          exists if the command has a terminal, and names the isolation in which it started
    ID.keys         a named pipe for typing into that terminal
    ID.sandboxed    exists if the command runs in the sandbox, and has what is needed to explain a refusal
"""
