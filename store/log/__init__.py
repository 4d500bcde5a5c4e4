"""How a session's log is stored, and how it is read back, copied and removed. None of this needs a worker.

A log's newest items are in Temporal, and the older ones are in the blob store:

    head ──▶ segment ──▶ segment ──▶ …      sealed, in the blob store
      └────▶ run ──▶ run ──▶ …              not sealed yet, in Temporal's histories

A run records the items of each step in a marker in its history. Temporal deletes closed runs after their retention, so
a run seals its items before it ends: it copies them to the store as a segment. A segment never changes and names the
one before it, so a fork can share its parent's segments. The head is the one part that is overwritten. It names the
newest segment, holds the state at that point, and names the last run that registered.

A session must recognize a repeated input id at any age, but its state remembers only recent ids. So each segment lists
the ids that it uses, and every few segments also carry an index of all the ids so far.

    reader.py              Joins the segments and the histories into a `SessionView`. Start here.
    segments.py            Segments and heads.
    id_index.py            The index of input ids.
    history.py             A session's runs in Temporal, and what their histories hold.
    unsealed_runs.py       Finding the runs after the head by their links.
    hidden_runs.py         What the store knows about runs that nothing links to.
    visibility.py          Listing runs within Temporal's rate limit.
    follower.py            Following a log as it grows.
    outages.py             Retrying a read while Temporal or the store is down.
    descendants.py         Finding a session's parent and children.
    creation.py            Writing the log of a new session, for a fork or an import.
    archive.py             Exporting and importing a session tree as a ZIP file.
    removal.py             Deleting a session.
    shared_blobs.py        Which of its blobs other sessions need.
    workflow_runs.py       Finding and deleting its runs, and those of the workflows that serve it.
    own_folders.py         Which sessions work in each folder that was made for one.
    expiries.py            When each session with `expire_after` is due.
    deletion_requests.py   Asking hosts to delete what they hold of a removed session.
    saved_replies.py       The replies of an unfinished backtest.
    settings_and_spend.py  A copy of the two things that must survive the loss of a history.

`dawam.activities.log` writes the log of a running session.
"""
