"""Whether this machine can sandbox a command. Where it cannot, the other tests run without a sandbox."""

from pathlib import Path

import pytest

from dawam.activities.sandbox.probing import support

_found = support(Path("/nonexistent"))
HAS_SANDBOX = _found.problem is None and _found.shares_loopback
needs_sandbox = pytest.mark.skipif(not HAS_SANDBOX, reason=f"needs the sandbox: {_found.problem}")
