"""An application's hooks. `session/hooks/` decides when each is called.

base.py       `Hooks`, which an application subclasses
calling.py    Calling one hook, with its timeout and its retries
reviews.py    The activities for `on_input`, `instructions`, `before_call` and `after_call`
requests.py   `around_request`, inside the Ask activity
events.py     The activity for `on_event`
keeping.py    Keeping unreviewed results and events out of the log

`mcp_headers` is called from `activities/mcp/`.
"""
