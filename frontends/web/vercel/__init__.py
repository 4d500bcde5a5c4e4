"""The UI message stream of Vercel's AI SDK, for `useChat`. Its chat is our session: see docs/vercel-ai.md.

    handlers.py    the routes, and the stream of one reply
    inputs.py      finds what is new in a request
    transcript.py  turns the log into the SDK's messages and their parts
    chunks.py      makes the chunks that bring a client's message up to date

What it has in common with AG-UI is in `chats/`.
"""
