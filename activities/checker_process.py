"""Answers `checker.py`, a line of JSON for a line, until its input ends or one check takes too long."""

import json
import signal
import sys

from dawam.session.turns.output_schema import check_answer, schema_problem

SECONDS = 3
"""Of processor time, so that a busy machine fails no check."""

if __name__ == "__main__":
    for line in sys.stdin:
        schema, reply = json.loads(line)
        # Nothing handles this timer's signal, so it ends the process even in the middle of a regular expression.
        signal.setitimer(signal.ITIMER_PROF, SECONDS)
        verdict = ("", schema_problem(schema)) if reply is None else check_answer(reply, schema)
        sys.stdout.write(json.dumps(verdict) + "\n")
        sys.stdout.flush()
