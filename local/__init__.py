"""Working with sessions from this machine, for any front end. Nothing here prints or reads a terminal.

A front end that follows a session calls `target.find_target` and `Target.prepare`, and does everything else through
`attached.AttachedSession`. A command that does one thing and exits uses `Client`, or a function in `actions/`.

**Who serves a session.** A session makes progress only while some worker polls its task queue. The user should not have
to start one, so the first of these that exists serves it:

1. The queue's own workers, such as `dawam worker`. If the user names a queue, its workers are relied on even while none
   is running.
2. A local worker that serves one of the session's ancestors.
3. A local worker in whichever process of this machine holds the session's lock file. `run` runs that worker itself.
   `chat`, ACP and `run --detach` start a background process, so that the work goes on after they exit. Any other such
   process stands by, and takes over if the lock becomes free.

A local worker has one user's keys and tools, so it accepts only the tasks of one session and its descendants. It gets
its workspace, tools and sandbox from the session's *hosting record*, so that a resume works as the last run did. A
command such as `stop` or `fork` needs a worker too, but must not start work. If the session has none, the command runs
a *control-only worker* until it is done.

For front ends:

- `target.py` decides who will serve a session, and with which settings. `models.py` finds and checks the model.
- `attached.py` sends inputs and follows the log. `done.py` says when to stop waiting for an input.
- `approval_card.py` says what to show of a call that awaits approval.
- `uploads.py` sends this machine's files with a message, and `file_list.py` names the files in a log.
- `named_files.py` reads the files that a person names in a message.
- `skills.py` lists the skills that a person can call as `/name`, and adds one's text to a message.
- `actions/` has the commands that do not attach, and `checkpoints/` has `diff`, `undo` and `redo`.

For serving:

- `serving.py` takes the lock and runs a worker while nothing else serves the session.
- `background.py` does that in a process of its own.
- `workers.py` defines the two local workers, and `session_tree.py` keeps them to one session tree.
- `hosting.py` has the hosting record, and a session's other files in `DAWAM_HOME`.
"""
