"""The child process of `checker.py`. It runs until its input ends or one check takes too long.

It reads a line of JSON, `[schema, reply]`, and writes a line of JSON, `[answer, problem]`. If the reply is null, it
checks the schema itself.
"""

import json
import signal
import sys

from dawam.session.turns.output_schema import check_answer, schema_problem

CPU_SECONDS = 3
"""The limit for one check. It counts CPU time, so that a busy machine does not make a check fail."""

if __name__ == "__main__":
    for line in sys.stdin:
        schema, reply = json.loads(line)
        # Nothing handles this timer's signal, so it ends the process even in the middle of a regular expression.
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
        verdict = ("", schema_problem(schema)) if reply is None else check_answer(reply, schema)
        sys.stdout.write(json.dumps(verdict) + "\n")
        sys.stdout.flush()
