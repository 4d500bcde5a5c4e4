"""Turning an MCP tool's result into an outcome. Import this lazily: it loads the `mcp` package."""

import asyncio
import base64
import io
import json
from typing import TYPE_CHECKING, Any

from mcp import types

from dawam.session.calls.operations import Outcome
from dawam.session.context.messages import Image
from dawam.session.errors import DawamError
from dawam.session.inputs.content import MAX_IMAGES
from dawam.store.blobs.base import BlobStore, blob_folder, put_blob

if TYPE_CHECKING:
    from dawam.activities.tools.images.scaling import Prepared


async def to_outcome(result: types.CallToolResult, tool: str, store: BlobStore, session: str) -> Outcome:
    lines: list[str] = []
    images: list[Image] = []

    async def keep_image(encoded: str) -> str:
        if len(images) == MAX_IMAGES:
            return f"[An image is left out: a result may have {MAX_IMAGES}]"
        try:
            prepared = await asyncio.to_thread(_prepare, encoded)
            blob = await put_blob(store, prepared.data, blob_folder(session))
        except (DawamError, ValueError, OSError) as error:  # The call has run, so keep the rest.
            return f"[An image is left out: {error}]"
        name = f"image {len(images) + 1} from {tool}"
        images.append(Image(blob=blob, media_type=prepared.media_type, size=len(prepared.data), name=name))
        return f"[{name}: {prepared.description}]"

    for block in result.content:
        match block.resource if isinstance(block, types.EmbeddedResource) else block:
            case types.TextContent(text=text):
                lines.append(text)
            case types.ImageContent(data=data):
                lines.append(await keep_image(data))
            case types.TextResourceContents(uri=uri, text=text):
                lines.append(f"[Resource {uri}]\n{text}")
            case types.BlobResourceContents(blob=data, mime_type=str(kind)) if kind.startswith("image/"):
                lines.append(await keep_image(data))
            case types.BlobResourceContents(uri=uri, mime_type=kind):
                lines.append(f"[Resource {uri} is left out: it is binary ({kind or 'of unknown type'})]")
            case types.ResourceLink(uri=uri, name=name, description=description):
                lines.append(f"[Link to {name}: {uri}] {description or ''}".rstrip())
            case types.AudioContent(mime_type=kind):
                lines.append(f"[Audio is left out ({kind})]")
    if result.structured_content is not None and not _is_repeated(result):
        lines.append(json.dumps(result.structured_content, ensure_ascii=False))
    text = "\n".join(lines)
    if result.is_error:
        return Outcome(state="failed", error=text or "The tool reported an error.", images=tuple(images) or None)
    return Outcome(output=text, images=tuple(images) or None)


def _is_repeated(result: types.CallToolResult) -> bool:
    """Whether the text already holds the structured data. The protocol advises that, but many servers summarize."""
    data = result.structured_content
    texts = [block.text for block in result.content if isinstance(block, types.TextContent)]
    values = [_value_of(text) for text in texts]
    if data in values:
        return True
    # Servers wrap a value that is not an object under one of these keys, which adds no information.
    if texts and isinstance(data, dict) and list(data) in (["result"], ["content"]):
        return next(iter(data.values())) in (*texts, *values, texts, values)
    return False


def _value_of(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def _prepare(encoded: str) -> "Prepared":
    from dawam.activities.tools.images.scaling import prepare_image

    return prepare_image(io.BytesIO(base64.b64decode(encoded)))
