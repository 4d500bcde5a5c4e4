"""What the Ask activity shares with the code that shows a past request, or asks one again in a backtest."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from dawam.activities.credentials import Credentials
from dawam.activities.operations.sanitizing import log_bug
from dawam.session.budget.price import Price
from dawam.session.context import sizes
from dawam.session.context.builder import Context
from dawam.session.context.messages import Reply, Request, Usage
from dawam.session.errors import DawamError
from dawam.session.settings.fields import Settings
from dawam.session.text import clean, shorten
from dawam.store.blobs.base import BlobReader, session_key

from . import prices
from .images import load_images

_LONGEST_ERROR = 4000


async def build_request(
    context: Context, model: str, settings: Settings, session: str, blobs: BlobReader, *, summary: bool = False
) -> Request:
    provider, _, name = model.partition(":")
    messages, images = await load_images(blobs, context)
    return Request(
        model=name,
        system=context.system,
        messages=messages,
        tools=context.tools,
        effort=settings.effort,
        max_output_tokens=settings.max_output_tokens,
        output_schema=None if summary else settings.output_schema,
        cache_key=session_key(session),
        provider=provider,
        images=images,
    )


def counted_usage(context: Context, reply: Reply) -> tuple[Usage | None, Usage]:
    """Return the usage that the provider reported, and the usage to count, which is an estimate if there is none."""
    if reply.usage and reply.usage.input_tokens:
        return reply.usage, reply.usage
    written = len(reply.text) + sum(len(call.arguments) for call in reply.calls)
    per_token = sizes.CHARACTERS_PER_TOKEN
    return None, Usage(input_tokens=context.characters // per_token, output_tokens=written // per_token)


def priced(reply: Reply, context: Context, model: str, own_prices: Mapping[str, Price]) -> Reply:
    return reply.model_copy(update={"cost": prices.cost(model, counted_usage(context, reply)[1], own_prices)})


@contextmanager
def hiding_bugs(place: str, credentials: Credentials, session: str) -> Iterator[None]:
    """An exception's message may hold a secret, so only its type goes into the session's log."""
    try:
        yield
    except DawamError as error:
        error.args = (credentials.redact(str(error)),)
        raise
    except Exception as error:
        log_bug(credentials, place, error, session)
        raise DawamError(f"{place} raised {type(error).__name__}. The worker's log has the rest") from None


def describe(error: Exception, credentials: Credentials) -> str:
    message = str(error) if isinstance(error, DawamError) else f"{type(error).__name__}: {error}"
    return shorten(clean(credentials.redact(message)), _LONGEST_ERROR)
