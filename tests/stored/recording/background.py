"""The scene of commands that run on after their call's result."""

from support.durable import roll_over

from .script import call


def in_background(name):
    """An input for a command that leaves a line in NAME.ran, and ends once NAME.go is in the workspace."""
    command = f"echo x >> {name}.ran; echo ready; until [ -e {name}.go ]; do sleep 0.05; done; echo {name}-done"
    return call("Bash", command=command, background=True, until="ready")


async def background(stage):
    """Commands that are read, typed into, carried over a rollover and cancelled, or that end with the session."""

    async def start(text):
        await stage.ask(text)
        return (await stage.items("background"))[-1].call_id

    stage.setenv(DAWAM_ROLLOVER_EVENTS=150)
    async with await stage.worker():
        await stage.ask(call("BashOutput", call_id=await start(in_background("carried"))))
        await roll_over(stage)
        (stage.workspace / "carried.go").touch()
        await stage.has_logged("exit")

        asking = await start(call("Bash", command="echo ready; read word; echo $word", until="ready", tty=True))
        await stage.ask(call("BashInput", call_id=asking, text="typed\n"))
        await stage.has_logged("exit", 2)

        await stage.client.cancel(stage.session, await start(in_background("cancelled")))
        await start(in_background("stopped"))
        await stage.client.stop(stage.session, when_idle=True)


SCENES = [background]
