"""Backtests, and tests that are made from recorded sessions. docs/backtests.md describes both.

running.py     `dawam.backtest`. Start here.
recordings.py  Finding and reading the sessions, in the store or in exports.
deploy.py      The worker that is being tried.
calls.py       Putting the recorded calls through its tools, rules and hooks.
turns.py       Asking the recorded turns again, and saving the replies.
sending.py     Sending one request within the budget, and through the provider's errors.
report.py      What a backtest has found. text.py puts that into words.
playback.py    Playing an export to a real worker, for `dawam.testing`. player.py plays one session of it.

`session/replay/` has the parts that need no I/O.
"""
