"""A host replaces the context builder, the operation manager and the blob store."""

from dataclasses import replace

import pytest
from PIL import Image

from dawam import Outcome, Worker, build_context
from support.hosts import bytes_under, calling, history_bytes, run_calls
from support.provider import Call, Say, bash


@pytest.mark.slow
async def test_own_context_builder_shapes_requests_and_its_fault_fails_one_input(rig, caplog):
    def builder(items):
        context = build_context(items)
        if context.messages[-1].text == "Break":
            raise ValueError("cannot build")
        return replace(context, system="Be brief.", messages=context.messages[-1:])

    rig.provider.script = lambda _: Say("Yes")
    async with await rig.worker(context_builder=builder):
        answers = [await rig.client.ask(rig.session, text) for text in ("One", "Break", "Two")]
    failure = "the context builder raised ValueError. The worker's log has the rest"
    assert [answer.text for answer in answers] == ["Yes", failure, "Yes"]
    assert "ValueError: cannot build" in caplog.text
    assert [(seen.system, seen.text) for seen in rig.provider.requests] == [("Be brief.", "One"), ("Be brief.", "Two")]


@pytest.mark.slow
async def test_own_operation_manager_decides_what_runs_and_leaks_no_key(rig):
    class Manager:
        def __init__(self, local):
            self.local, self.cancel, self.tried = local, local.cancel, set()

        async def watch(self, assignment):
            command = assignment.operation.input["command"]
            first = command not in self.tried
            self.tried.add(command)
            match command:
                case "touch remote":
                    return Outcome(output={"text": f"elsewhere \ud800 {rig.provider.key}", "exit_code": 0})
                case "touch flaky" if first:
                    raise ConnectionError(rig.provider.key)
                case "touch forgotten" if first:
                    return None
            return await self.local.watch(assignment)

    async with await rig.worker(operation_manager=Manager):
        remote, *local = await run_calls(rig, bash("touch remote"), bash("touch forgotten"), bash("touch flaky"))
    assert remote.text.startswith("elsewhere") and not any(result.is_error for result in local)
    assert {path.name for path in rig.workspace.iterdir()} == {"forgotten", "flaky"}
    assert {"Bash", "Read", "Edit", "Write"} & set(rig.provider.requests[0].tools) == {"Bash"}
    history = await history_bytes(rig)
    assert b"ConnectionError" in history and b"ConnectionError: " not in history and b"not an Outcome" in history
    assert rig.provider.key.encode() not in history


class MemoryStore:
    def __init__(self):
        self.blobs = {}

    async def get(self, key):
        return self.blobs.get(key)

    async def put(self, key, data):
        self.blobs[key] = data

    async def delete(self, key):
        self.blobs.pop(key, None)

    async def keys(self, folder):
        return [key for key in self.blobs if key.startswith(f"{folder}/")]


@pytest.mark.slow
async def test_own_blob_store_holds_the_whole_session(rig):
    store = MemoryStore()
    rig.client = await rig.connect(store=store)
    Image.new("RGB", (9, 9)).save(rig.workspace / "a.png")
    async with Worker(rig.client, workspace=rig.workspace):
        (result,) = await run_calls(rig, Call("ViewImage", {"path": "a.png"}))
        await rig.client.stop(rig.session)
    rig.provider.script = calling()
    async with Worker(await rig.connect(store=store), workspace=rig.workspace):
        assert (await rig.client.ask(rig.session, "Again")).text == "Done"
    assert sum(message.images for message in rig.provider.requests[-1].messages) == 1
    assert result.images[0].blob in store.blobs
    assert bytes_under(rig.home / "store") == b""
