"""How a process can be told to be a model's command, however it has changed its environment or its parent.

Linux has a limit on file locks that it no longer enforces. Children inherit it, and cannot raise it again. So its hard
value serves as a mark: 1 for a model's command, and 0 for one in a sandbox. Other systems have only a variable.
"""

import os
import resource
import sys

_RLIMIT_LOCKS = 10
_VARIABLE = "DAWAM_MODEL_COMMAND"


def mark(*, sandboxed: bool) -> dict[str, str]:
    """Mark this process and its children. Returns the variable to give them too."""
    if sys.platform == "linux" and resource.getrlimit(_RLIMIT_LOCKS)[1] != 0:
        resource.setrlimit(_RLIMIT_LOCKS, (0, 0) if sandboxed else (1, 1))
    return {_VARIABLE: "1"}


def is_model_command() -> bool:
    return _VARIABLE in os.environ or (sys.platform == "linux" and resource.getrlimit(_RLIMIT_LOCKS)[1] in (0, 1))
