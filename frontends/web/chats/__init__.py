"""What the chat protocols, `agui/` and `vercel/`, have in common.

In both, a client posts its whole conversation, of which only the end is new. It gets a stream that ends once its
message is answered, or once the session waits for this caller. That exchange is a "run" in these three packages, where
the word never means a run of a Temporal workflow.

    body.py         reads a request that repeats every attachment of its conversation
    attachments.py  turns a message's parts into an input's content
    run.py          delivers a run's inputs, and follows the log
    ending.py       decides when a run ends
    decisions.py    words a held call for its approver, and tells one who came too late
"""
