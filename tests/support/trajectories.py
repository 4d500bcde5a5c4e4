"""Simulated sessions, each with something that ATIF has no plain place for."""

import json
from pathlib import PurePath

from dawam.frontends.cli.render.atif import AtifExport
from dawam.session.calls.operations import Outcome
from dawam.session.context.messages import Usage

from .simulation import call, image, working
from .tree import Tree, agent

SECRET = "tenant-4711"
PAID = {"usage": Usage(input_tokens=100, output_tokens=10, cache_read_tokens=60), "cost": 0.25}
MALFORMED = ['{"command": "ls', "[1]", '{"n": NaN}', '{"a":' * 100 + "1" + "}" * 100]


def translated(sessions, image_folder=None):
    """The first session's trajectory, as it is after JSON."""
    sessions = sessions if isinstance(sessions, dict) else {"root": sessions}
    logs = {name: one.log for name, one in sessions.items()}
    export = AtifExport(logs, "1.0", image_folder and PurePath(image_folder))
    return json.loads(json.dumps(export.trajectory(next(iter(logs))), allow_nan=False))


def late_result():
    session = working(context={"tenant": SECRET})
    slow, fast = session.model_calls("make", "ls", **PAID)
    session.finish(fast, "a.txt")
    session.advance(seconds=1)
    session.send("Hurry")
    session.finish(slow, "built")
    session.model_says("Waiting.", **PAID)
    session.model_says("Done.", **PAID)
    return session


def background_exit():
    session = working()
    (server,) = session.model_calls(call("Bash", command="serve", background=True))
    session.end(server, Outcome(output={"text": "Listening"}, runs_on=True))
    session.model_says("It is up.")
    session.finish(server, "Crashed", 1)
    return session


def malformed_calls():
    session = working()
    session.model_calls(*(call("Bash", written) for written in MALFORMED), call("no such tool", ""))
    session.model_fails("the key is wrong")
    return session


def held_call():
    session = working(approvals={"Bash": "ask"}, context=SECRET)
    (held,) = session.model_calls("rm -r /")
    session.send("Any news?")
    session.advance(seconds=1)
    session.model_says("It waits for you.")
    session.control("approve", call_id=held, arguments={"command": "rm -r build"})
    session.finish(held)
    session.send("As another", overrides={"context": f"{SECRET}-other"}, delivery="queue")
    session.model_says("Removed.")
    session.model_says("Hello.")
    return session


def compaction():
    session = late_result()
    session.control("compact")
    session.model_summarizes("It was built.", usage=PAID["usage"])
    session.send("And now?")
    session.model_says("Nothing.", **PAID)
    return session


def fork_in_place():
    session = late_result()
    session.control("fork", at=session.items("call")[-1].seq)
    return session


def fork_beside():
    parent = late_result()
    session = parent.fork_beside(parent.state.seq)
    session.send("Once more")
    session.model_says("Again.", **PAID)
    return session


def images():
    session = working()
    (view,) = session.model_calls(call("ViewImage", path="a.png"))
    session.end(view, Outcome(output="a.png: 1x1", images=[image("a")]))
    session.model_says("A dot.")
    return session


def nested_agents():
    tree = Tree(context=SECRET)
    tree.root.model_calls(agent("Outer"), **PAID)
    tree["call00001"].model_calls(agent("Inner"), **PAID)
    tree.settle().send("Any news?")
    tree.root.advance(seconds=1)
    tree.root.model_says("Not yet.", **PAID)
    tree["call00001/call00001"].model_says("Inner done", **PAID)
    tree["call00001"].model_says("Outer done", **PAID)
    tree.settle().model_says("All done", **PAID)
    return tree.sessions


CASES = [
    *(late_result, background_exit, malformed_calls, held_call, compaction),
    *(fork_in_place, fork_beside, images, nested_agents, working),
]
