"""The AG-UI protocol. Its thread is our session. Start reading at `run.py`.

What it has in common with Vercel's protocol is in `chats/`, which also says what a run is.
"""
