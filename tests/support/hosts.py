"""Scripts, worker processes and readings that the tests of tools, providers and fleets share."""

from dawam.store.blobs.base import FolderStore
from dawam.store.blobs.disk import files_under, read_if_present
from support.provider import Say, bash
from support.rig import until


def calling(*calls):
    """A script that makes these calls for the input "Go", and otherwise only answers."""
    return lambda seen: Say(calls=list(calls)) if seen.new[-1].text == "Go" else Say("Done")


def gated(name):
    """A command that leaves a line in NAME.ran, and ends once NAME.go exists."""
    return bash(f"echo x >> {name}.ran; until [ -e {name}.go ]; do sleep 0.05; done; echo {name}-done")


async def results(rig, session=None):
    """In the order of the calls."""
    return sorted(await rig.items("result", session), key=lambda result: result.call_id)


async def run_calls(rig, *calls, settings=None):
    rig.provider.script = calling(*calls)
    answer = await rig.client.ask(rig.session, "Go", settings=settings)
    assert (answer.state, answer.text) == ("answered", "Done")
    return (await results(rig))[-len(calls) :]


async def held(rig):
    return [call.call_id for call in (await rig.client.status(rig.session)).pending_approvals]


async def serving(process):
    """Wait for a `dawam worker` process to be up."""
    await until(lambda: '"serving"' in process.err or process.code is not None, 60)
    assert process.code is None, process.err
    return process


async def start_worker(rig, *arguments, queue=None, **options):
    return await serving(rig.spawn("worker", "--task-queue", queue or rig.queue, *arguments, **options))


async def histories(rig):
    """The history of each run of the session, as the server holds it."""
    latest = await rig.temporal.get_workflow_handle(rig.session).describe()

    async def listed():
        runs = {run.run_id async for run in rig.temporal.list_workflows(f"WorkflowId = '{rig.session}'")}
        return latest.run_id in runs and runs

    handles = [rig.temporal.get_workflow_handle(rig.session, run_id=run) for run in await until(listed)]
    return [await handle.fetch_history() for handle in handles]


async def history_bytes(rig):
    return b"".join(event.SerializeToString() for history in await histories(rig) for event in history.events)


async def run_id(rig):
    return (await rig.temporal.get_workflow_handle(rig.session).describe()).run_id


class ForbiddingStore(FolderStore):
    """A store with one folder that cannot be listed. A folder's mode would not stop tests that run as root."""

    def __init__(self, root, forbidden):
        super().__init__(root)
        self.forbidden = forbidden

    async def keys(self, folder):
        if folder == self.forbidden:
            raise PermissionError(folder)
        return await super().keys(folder)


def bytes_under(folder):
    """A running worker may delete a file meanwhile."""
    return b"".join(read_if_present(path) or b"" for path in files_under(folder) if path.is_file())
