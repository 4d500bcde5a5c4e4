"""What the Temporal UI is given to show."""

import json

import pytest
from markdown_it import MarkdownIt
from temporalio.api.sdk.v1 import WorkflowMetadata

from support.provider import Say, bash
from support.rig import until

COMMAND = "sleep 600 # **a** ``<b>c</b>` [d](e) ![f](g)"


@pytest.mark.slow
async def test_history_has_summaries_and_a_models_markup_stays_text(rig):
    rig.provider.script = [Say(calls=[bash(COMMAND)])]
    handle = rig.temporal.get_workflow_handle(rig.session)
    async with await rig.worker():
        await rig.client.send(rig.session, "Go")
        await until(lambda: rig.items("call"))
        metadata = await handle.query("__temporal_workflow_metadata", result_type=WorkflowMetadata)
    payloads = [event.user_metadata.summary.data async for event in handle.fetch_history_events()]
    summaries = {json.loads(data) for data in payloads if data}
    assert {"turn 1", f"Bash: {COMMAND}"} <= summaries
    assert any(summary.startswith("log 1: opened") for summary in summaries)
    *_, call = [token for token in MarkdownIt().parse(metadata.current_details) if token.type == "inline"]
    assert [(part.type, part.content) for part in call.children] == [
        ("text", "call00001 running: "),
        ("code_inline", f"Bash: {COMMAND}"),
    ]
    assert metadata.current_details.startswith("**running**")
