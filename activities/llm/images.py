"""Loading the images and PDFs of a request from the blob store."""

from dataclasses import replace

from dawam.session.context.builder import Context
from dawam.session.context.messages import AssistantMessage, Message, UserMessage
from dawam.store.blobs.base import BlobReader
from dawam.store.blobs.codec import get_if_present
from dawam.store.blobs.files import whole_if_present


async def load_images(store: BlobReader, context: Context) -> tuple[list[Message], dict[str, bytes]]:
    """Return the request's messages, and the bytes of their images and PDFs by blob key.

    A restore of the store can lose an image, and no history has a copy. The model then gets a note in its place. That
    changes the prompt, so the replies after it are marked `rebased`: their signed reasoning is no longer valid.
    """
    images: dict[str, bytes] = {}
    messages: list[Message] = []
    has_changed = False
    for message in context.messages:
        if isinstance(message, UserMessage) and message.documents:
            for document in message.documents:
                if (data := await whole_if_present(store, document)) is not None:
                    images[document.blob] = data
            notes = [f"[The file {one.name} has been lost]" for one in message.documents if one.blob not in images]
            present = [one for one in message.documents if one.blob in images]
            message = replace(message, text="\n".join([message.text, *notes]), documents=present)
            has_changed = has_changed or bool(notes)
        if isinstance(message, AssistantMessage):
            messages.append(replace(message, rebased=True) if has_changed else message)
        elif message.images:
            for key in {image.blob for image in message.images} - images.keys():
                if (data := await get_if_present(store, key)) is not None:
                    images[key] = data
            notes = [f"[The image {one.name} has been lost]" for one in message.images if one.blob not in images]
            kept = [image for image in message.images if image.blob in images]
            messages.append(replace(message, text="\n".join([message.text, *notes]), images=kept))
            has_changed = has_changed or bool(notes)
        else:
            messages.append(message)
    return messages, images
