"""Recovery: what a session tries when a provider refuses a request for its content.

Every request is built from the whole log. So if a provider refuses one, say for an image that it cannot read, it would
refuse every later request too, and the session would be stuck for good. Providers word their errors differently, and
often do not say what is wrong. So the session finds out by experiment, with remedies: changes to the request, such as
leaving out images or shrinking the context. `remedies.py` says what each does.

A remedy loses information, and an error may also end by chance. So a remedy is kept only on good evidence:

1. After a refusal, the request is sent again with one more remedy, chosen from those that would change it. A remedy
   that has helped before, or that the error's message points to, goes first. If the message points to none, the first
   try is to resend the request unchanged.
2. At first a remedy is only being tried. It changes the request and nothing else, and is dropped when a request passes
   or the input is settled. So if the cause lay elsewhere, nothing of the context is lost.
3. Remedies add up. The exception is that reasoning is put back if nothing points to it, since some providers refuse a
   call that lacks its reasoning.
4. When a request passes, only the last remedy gets the credit. If an earlier one was needed too, the next turn is
   refused, and finds that out.
5. That remedy is kept if the error pointed to it, or if it has helped before. Otherwise the next turn is sent without
   it. If that turn passes, the remedy is forgotten.
6. A kept remedy applies to one model. A smaller context is kept as a compaction, which applies to all models.

`RecoveryState` is part of the session's state, and like the rest of it is a fold of the log's items.
"""

from typing import get_args

from dawam.session.log import items as log
from dawam.session.log.items import Remedies, Remedy
from dawam.session.record import Record

SHRINKS: tuple[Remedy, ...] = ("last-trial", "shrink-1", "shrink-2", "shrink-3", "omit")
"""The remedies that need a trial compaction, from the mildest. Each replaces those before it.

The first repeats whichever of the others helped last, and so costs no new summary.
"""
MAX_OMISSIONS = 2
"""How often `omit` is tried for one input. A model that has lost its context may fetch the refused text again."""


def kind_of(remedy: Remedy) -> str:
    """Remedies of one kind address the same cause, such as the several ways to shrink the context."""
    return "shrink" if remedy in SHRINKS else remedy.removesuffix("-again")


class RecoveryState(Record):
    model: str | None = None
    kept: Remedies = Remedies()
    tries: tuple[log.Recovery, ...] = ()
    """The remedies being tried, in order."""
    helped: tuple[str, ...] = ()
    """The kinds of remedy that have got a request through, but are not kept yet."""
    trial: log.Trial | None = None
    suspect: int | None = None
    """The seq at which `unseen` helped. Its second try hides the same items, even though newer ones have come."""
    omissions: int = 0
    skipped: bool = False
    """Whether the compaction that is due was put off, because there was no summary."""

    def for_model(self, model: str) -> "RecoveryState":
        return self if model == self.model else RecoveryState(model=model)

    @property
    def shrink(self) -> Remedy | None:
        """The strongest of the shrinking remedies being tried."""
        return next((one.remedy for one in reversed(self.tries) if one.remedy in SHRINKS), None)

    @property
    def needs_trial(self) -> bool:
        return self.shrink is not None and self.trial is None

    @property
    def has_used_retries(self) -> bool:
        """Whether the error being worked on has been retried for as long as `retry_for` allows."""
        return any(one.after_retries for one in self.tries)

    @property
    def remedies(self) -> Remedies | None:
        """The remedies for the next request: those that are kept, and those being tried."""
        remedies = self.kept
        for one in self.tries:
            is_withdrawn = one.remedy == "reasoning" and one is not self.tries[-1] and not self._is_backed(one)
            if not is_withdrawn:
                remedies = _with(remedies, one)
        if self.shrink and self.trial:
            remedies = remedies.model_copy(update={"trial": self.trial.seq})
        return None if remedies == Remedies() else remedies

    @property
    def deserves_keeping(self) -> bool:
        """Whether to keep the last remedy, if its request passes."""
        return self._is_backed(self.tries[-1])

    def left(self, offered: tuple[Remedy, ...], named: str | None) -> list[Remedy]:
        """The remedies still to try, in order.

        `offered` has those that would change the refused request, and `named` is the kind that the error points to.
        """
        used = {one.remedy for one in self.tries}
        if self.shrink:
            used.update(SHRINKS[: SHRINKS.index(self.shrink)])
        if self.omissions >= MAX_OMISSIONS:
            used.add("omit")

        possible = set(offered)
        if offered and named == "content" and not self.tries:
            possible.add("resend")
        if self.trial:
            possible.add("last-trial")
        if self.suspect:
            possible.add("unseen")
        if "reasoning" in offered and "reasoning" in used:
            possible.add("reasoning-again")

        def priority(remedy: Remedy) -> tuple[bool, ...]:
            """An earlier condition outweighs all later ones."""
            has_helped = kind_of(remedy) in self.helped
            return (
                remedy != "omit",
                remedy == "resend",
                has_helped and remedy not in SHRINKS,
                kind_of(remedy) == named,
                has_helped,
            )

        in_default_order = [remedy for remedy in get_args(Remedy) if remedy in possible and remedy not in used]
        return sorted(in_default_order, key=priority, reverse=True)

    def after(self, item: log.Item) -> "RecoveryState":
        match item:
            case log.Recovery(action="try", remedy="unseen") if self.suspect:
                return self._but(tries=(*self.tries, item.model_copy(update={"seq": self.suspect})), suspect=None)
            case log.Recovery(action="try"):
                needs_new_trial = item.remedy in SHRINKS[1:]
                return self._but(
                    tries=(*self.tries, item),
                    trial=None if needs_new_trial else self.trial,
                    omissions=self.omissions + (item.remedy == "omit"),
                )
            case log.Recovery(action="skip"):
                return self._but(skipped=True)
            case log.Trial() if self.needs_trial:
                return self._but(trial=item)
            case log.Recovery(action="helped", remedy=remedy) if remedy:
                suspect = self.tries[-1].seq if remedy == "unseen" else self.suspect
                return self._but(helped=(*self.helped, kind_of(remedy)), suspect=suspect)
            case log.Recovery(action="keep"):
                return self._but(kept=_with(self.kept, self.tries[-1]))
            case log.Responded() if self.tries and self.tries[-1].remedy != "resend":
                return self._but(tries=(), trial=self.trial if "shrink" in self.helped else None)
            case log.Responded() if self.tries or self.helped:
                return self._but(tries=(), helped=(), trial=None, suspect=None)
            case log.Compacted():
                unseen = tuple(seq for seq in self.kept.unseen or () if seq >= item.keep_from)
                return self._but(
                    kept=self.kept.model_copy(update={"unseen": unseen or None}), trial=None, skipped=False
                )
        return self

    def settled(self) -> "RecoveryState":
        """The state once the inputs have their answer. Any remedies still being tried did not help."""
        return RecoveryState(model=self.model, kept=self.kept) if self.tries else self._but(omissions=0)

    def _is_backed(self, tried: log.Recovery) -> bool:
        """Whether there is evidence for a remedy: the error points to it, or its kind has helped before."""
        return bool(tried.named or (tried.remedy and kind_of(tried.remedy) in self.helped))

    def _but(self, **fields: object) -> "RecoveryState":
        return self.model_copy(update=fields)


def _with(remedies: Remedies, tried: log.Recovery) -> Remedies:
    match tried.remedy and kind_of(tried.remedy):
        case "reasoning" | "documents" | "images" as name:
            return remedies.model_copy(update={name: tried.seq})
        case "order":
            return remedies.model_copy(update={"order": True})
        case "unseen":
            return remedies.model_copy(update={"unseen": (*(remedies.unseen or ()), tried.seq)})
    return remedies
