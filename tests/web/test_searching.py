"""Finding the failed, the costliest and the latest active sessions, in Python and over HTTP."""

import pytest

from dawam import Settings, UsageError
from dawam.client.reading import finding
from support.durable import ended
from support.rig import until
from support.tickets import PRICES, open_tickets

pytestmark = pytest.mark.slow


@pytest.fixture
async def find(rig):
    """Gives the short names of a page's sessions, and the page."""

    async def find(**options):
        page = await rig.client.find_page(labels={"test": rig.session}, **options)
        return [one.session.removeprefix(f"{rig.session}-") for one in page.summaries], page

    rig.setenv(DAWAM_PRICES=PRICES)
    async with await rig.worker():
        await open_tickets(rig)
        yield find


async def test_failed_session_is_found_on_the_first_page_until_a_later_task_succeeds(rig, find):
    names, page = await find(failed=True, size=1)
    assert (names, page.summaries[0].failure) == (["broken"], "failed")
    assert (await find(failed=False))[0] == ["newest", "dear", "revived"]
    await rig.client.ask(f"{rig.session}-broken", "say Again")

    async def is_gone():
        return (await find(failed=True))[0] == []

    await until(is_gone)


async def test_sorted_pages_follow_each_other_and_say_if_the_bound_cut_them(rig, find, monkeypatch):
    assert (await find(order="cost", size=1))[0] == ["dear"]
    names, page = await find(order="activity", size=3)
    assert (names, page.is_partial) == (["revived", "newest", "broken"], False)
    names, page = await find(order="activity", size=3, page=page.next)
    assert (names, page.next) == (["dear"], None)

    for most, expected in [(4, (["revived"], False)), (3, (["newest"], True))]:
        monkeypatch.setattr(finding, "MAX_SORTED", most)
        names, page = await find(order="activity", size=1)
        assert (names, page.is_partial) == expected
    with pytest.raises(UsageError, match=r"^page: "):
        await find(order="cost", page=(await find(size=1))[1].next)
    with pytest.raises(UsageError, match=r"^page: "):
        await find(page=page.next)


async def test_title_is_searched_and_goes_with_its_session(rig, find):
    assert (await find(text="INVOICE on"))[0] == (await find(text="-broken"))[0] == ["broken"]
    rig.session, ours = f"{rig.session}-broken", rig.session
    await rig.client.stop(rig.session)
    await ended(rig)
    await rig.client.remove(rig.session)
    rig.session = ours

    async def is_gone():
        return (await find(text="invoice", order="cost"))[0] == []

    await until(is_gone)


async def test_tenant_searches_only_its_own_sessions_and_sees_that_one_failed_but_not_why(rig, find, caller):
    http = caller(labels={"test": rig.session, "tenant": "t1"})
    assert (await http.get("/sessions", params={"text": "accounts"})).json()["summaries"] == []
    reply = await http.get("/sessions", params={"order": "activity"})
    shown = [(one["title"], one["failure"]) for one in reply.json()["summaries"]]
    assert shown == [("say Where is <b>my</b> parcel?", None), ("break on the invoice", "failed")]
    assert "expired" not in reply.text
    assert "order: " in (await http.get("/sessions", params={"order": "size"})).json()["error"]


async def test_pages_tell_nothing_of_the_sessions_that_a_function_hides(rig, find, caller):
    http = caller(sessions=lambda session: session == f"{rig.session}-revived")

    async def first(**query):
        page = (await http.get("/sessions", params={"order": "cost", "size": 1, **query})).json()
        return [one["session"] for one in page["summaries"]], page["next"]

    assert await first(text=f"{rig.session} the") == ([], None)
    assert await first(text=rig.session) == ([f"{rig.session}-revived"], None)


async def test_no_label_passes_for_a_failure(rig, find):
    labels = {"test": rig.session, "dawam:failed": "dawam:failed"}
    await rig.client.ask(f"{rig.session}-labelled", "say Fine", settings=Settings(labels=labels))

    async def is_listed():
        return "labelled" in (await find())[0]

    await until(is_listed)
    assert (await find(failed=True))[0] == ["broken"]
