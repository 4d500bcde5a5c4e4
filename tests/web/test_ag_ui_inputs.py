"""What AG-UI makes of odd requests. They go by plain HTTP, since the official client would not send them all."""

import base64
import io
import json
from uuid import uuid4

import PIL.Image
import pytest

from dawam import tool
from dawam.frontends.web.access import GRANTS
from support.web import mounted

PAINT = {"name": "paint", "description": "Colour the page", "parameters": {"type": "object"}}
MAIL = 'call mail {"to": "ann", "bcc": "eve"}'


def user(content):
    return {"id": uuid4().hex, "role": "user", "content": content}


def text(words):
    return {"type": "text", "text": words}


def media(kind, value, source="data"):
    return {"type": kind, "source": {"type": source, "value": value, "mimeType": f"{kind}/x"}}


def png(side=8):
    PIL.Image.new("1", (side, side)).save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()


def unusable():
    return [
        media("image", "AAAA"),
        *(media(kind, "not base64 é") for kind in ("audio", "video", "document")),
        *(media("image", value) for value in ("", "not base64 é", png()[:60], png(9000))),
        *(media("image", "https://images.example/a.png", source) for source in ("url", "file", "later")),
        {"type": "hologram"},
    ]


def runner(rig, caller):
    http = caller(labels={"test": rig.session}, write=True, grants=GRANTS)

    async def run(*messages, status=200, **fields):
        body = {"threadId": rig.session, "runId": uuid4().hex, "messages": messages, **fields}
        response = await http.post("/ag-ui", json=body)
        assert response.status_code == status, response.text
        return [json.loads(line[6:]) for line in response.text.split("\n") if line.startswith("data: ")]

    return run


@pytest.fixture
def run(rig, caller):
    return runner(rig, caller)


def warnings(events):
    return [event["value"] for event in events if event.get("name") == "warning"]


def answer(payload, call_id="call00001"):
    return {"interruptId": call_id, "status": "resolved", "payload": payload}


@pytest.fixture
def mail():
    @tool(needs_approval=True)
    def mail(to: str = "nobody", bcc: str = "nobody") -> str:
        """Send a mail."""
        return f"sent to {to} and {bcc}"

    return mail


@pytest.mark.slow
@pytest.mark.parametrize(("edited", "sent"), [({"to": "bob"}, "bob and nobody"), ({}, "nobody and nobody")])
async def test_edited_arguments_replace_all_of_the_calls_own(rig, run, mail, edited, sent):
    async with await rig.worker(tools=[mail]):
        await run(user(MAIL))
        events = await run(resume=[answer({"approved": True, "editedArgs": edited})])
    assert f"sent to {sent}" in events[-1]["result"]


@pytest.mark.slow
async def test_the_python_client_can_replace_them_too(rig, run, mail):
    async with await rig.worker(tools=[mail]):
        await run(message := user(MAIL))
        await rig.client.approve(rig.session, "call00001", arguments={"to": "bob"}, replace=True)
        assert "sent to bob and nobody" in (await rig.client.wait(rig.session, message["id"])).text


@pytest.mark.slow
async def test_only_an_explicit_yes_approves(rig, run, mail):
    odd = [None, "", "yes", "true", 1, 0, [], [True], {}, {"editedArgs": {}}, {"approved": True, "edited": {}}]
    odd += [{"approved": value} for value in ("true", 1, None)] + [{"approved": True, "editedArgs": "to=bob"}]
    resumes = [[answer(payload)] for payload in odd] + [[{"interruptId": "call00001", "status": "resolved"}]]
    async with await rig.worker(tools=[mail]):
        await run(user(MAIL))
        for resume in [*resumes, [answer(True), answer(False)], [answer(True), answer(1)]]:
            assert [event["type"] for event in await run(resume=resume)] == ["RUN_STARTED", "RUN_ERROR"], resume
        assert (await run())[-1]["outcome"]["type"] == "interrupt"
        denied = await run(resume=[answer({"approved": True}) | {"status": "cancelled"}])
    assert "approval was denied" in denied[-1]["result"]
    assert len(await rig.items("control")) == 1


@pytest.mark.slow
async def test_a_users_part_that_cannot_be_used_is_left_out_and_the_model_is_told(rig, run):
    parts = unusable()
    first = user([text("Look"), *parts, *[media("image", png())] * 21])
    async with await rig.worker():
        events = await run(user(" "), first)
        seen = rig.provider.requests[-1]
        assert len(warnings(events)) == seen.text.count("was left out") == len(parts) + 1
        assert (events[-1]["outcome"], sum(one.images for one in seen.messages)) == ({"type": "success"}, 20)
        assert "(audio) was left out" in (await run(first, user(parts[1:2])))[-1]["result"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "error", "result"),
    [([], None, "(no output)"), (["Half"], None, "Half"), (["Half"], "Broke", "Broke\nHalf")],
)
async def test_a_tools_result_keeps_its_text_and_its_error_whatever_else_it_has(rig, run, words, error, result):
    parts = [*unusable(), media("image", png())]
    message = {"id": "t", "role": "tool", "toolCallId": "call00001", "content": [*parts, *map(text, words)]}
    async with await rig.worker():
        await run(user("call paint {}"), tools=[PAINT])
        events = await run(message | ({"error": error} if error else {}), tools=[PAINT])
    assert (events[-1]["outcome"], len(warnings(events))) == ({"type": "success"}, len(parts))
    assert [(one.text, bool(one.is_error)) for one in await rig.items("result")] == [(result, bool(error))]


@pytest.mark.slow
async def test_attachments_do_not_put_a_thread_over_the_limit_on_a_body(rig):
    huge = user([text("Read"), media("document", "QUJD" * 100_000)])
    async with mounted(rig.client, max_bytes=100_000) as caller, await rig.worker():
        run = runner(rig, caller)
        assert "too large" in (await run(huge))[-1]["result"]
        await run(huge, user([text("Look"), media("image", png())]))
        assert rig.provider.requests[-1].new[-1].images == 1
        await run(user("QUJD" * 100_000), status=413)
        await run(user("a b " * 100_000), status=413)
        await run(resume=[answer({"approved": True, "editedArgs": {"value": "QUJD" * 100_000}})], status=413)
        await run(user([media("document", "QUJD" * 500_000)]), status=413)


async def test_a_run_that_brings_only_its_new_message_is_not_sent_the_conversation_again(rig, run):
    async with await rig.worker():
        await run(user("say Earlier"))
        later = user("say Later")
        for events in (await run(later), await run(later)):
            assert [event["delta"] for event in events if "delta" in event] == ["Later"]
            assert "Earlier" not in json.dumps(events)
    assert [one["content"] for one in (await run())[1]["messages"]] == ["say Earlier", "Earlier", "say Later", "Later"]
