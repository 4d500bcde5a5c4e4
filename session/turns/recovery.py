"""The ladder: what a session tries when a provider refuses a request for its content.

A request is made from the whole log, so one that is refused would be refused for every later input too. No list of
error messages can be complete, so the session finds out by trying:

1. After a refusal it sends the request again with one more remedy, of those that would change it. One that has helped
   before or that the error's words name goes first. `remedies.py` says what each does. If the words name none, the
   first try is to resend the request as it is, since some errors come by chance.
2. A remedy is only on trial. It changes the request and nothing else, and the trial ends when a request passes or the
   input is settled. So if the cause lay elsewhere, the context is whole once that is mended. Remedies add up, except
   that reasoning goes back in if nothing points to it: some providers refuse a call that lacks its own.
3. When a request passes, the credit goes to the last remedy alone. If an earlier one was needed too, the next turn is
   refused and finds that out.
4. That remedy is kept if the error named it, or if it has helped before. Otherwise the error may have ended by chance,
   so the next turn is sent whole. If that passes, the remedy is forgotten.
5. What is kept holds for one model. A smaller context is kept as a compaction, which holds for all.

The ladder is part of the state, and like the rest of it follows from the log's items.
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
"""For one input. A model that has lost its context may fetch again just what the provider refuses."""


def kind_of(remedy: Remedy) -> str:
    return "shrink" if remedy in SHRINKS else remedy.removesuffix("-again")


class RecoveryState(Record):
    model: str | None = None
    kept: Remedies = Remedies()
    tries: tuple[log.Recovery, ...] = ()
    """The remedies on trial, in order."""
    helped: tuple[str, ...] = ()
    """The families of those that got a request through, but are not kept yet."""
    trial: log.Trial | None = None
    suspect: int | None = None
    """The seq at which `unseen` helped. Its second try is on the same items, though newer ones have come."""
    omissions: int = 0
    skipped: bool = False
    """Whether the compaction that is due has been put off for want of a summary."""

    def for_model(self, model: str) -> "RecoveryState":
        return self if model == self.model else RecoveryState(model=model)

    @property
    def shrink(self) -> Remedy | None:
        """The strongest of the shrinking remedies on trial."""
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
        """Those for the next request."""
        remedies = self.kept
        for one in self.tries:
            is_withdrawn = one.remedy == "reasoning" and one is not self.tries[-1] and not self._is_backed(one)
            remedies = remedies if is_withdrawn else _with(remedies, one)
        if self.shrink and self.trial:
            remedies = remedies.model_copy(update={"trial": self.trial.seq})
        return None if remedies == Remedies() else remedies

    @property
    def deserves_keeping(self) -> bool:
        """Whether the last remedy does, if its request passes."""
        return self._is_backed(self.tries[-1])

    def left(self, offered: tuple[Remedy, ...], named: str | None) -> list[Remedy]:
        """Which of the remedies that would change a refused request are still to be tried, in order."""
        spent = {one.remedy for one in self.tries}
        if self.shrink:
            spent.update(SHRINKS[: SHRINKS.index(self.shrink)])
        if self.omissions >= MAX_OMISSIONS:
            spent.add("omit")
        also = {
            "resend": offered and named == "content" and not self.tries,
            "last-trial": self.trial,
            "unseen": self.suspect,
            "reasoning-again": "reasoning" in offered and "reasoning" in spent,
        }

        def rank(remedy: Remedy) -> tuple[bool, ...]:
            has_helped = kind_of(remedy) in self.helped
            loses_little = has_helped and remedy not in SHRINKS
            return remedy == "omit", remedy != "resend", not loses_little, kind_of(remedy) != named, not has_helped

        return sorted(
            (one for one in get_args(Remedy) if (one in offered or also.get(one)) and one not in spent), key=rank
        )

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
        """The inputs have their answer. If remedies were still on trial, they did not help."""
        return RecoveryState(model=self.model, kept=self.kept) if self.tries else self._but(omissions=0)

    def _is_backed(self, tried: log.Recovery) -> bool:
        return bool(tried.named or (tried.remedy and kind_of(tried.remedy) in self.helped))

    def _but(self, **fields: object) -> "RecoveryState":
        return self.model_copy(update=fields)


def _with(remedies: Remedies, tried: log.Recovery) -> Remedies:
    match tried.remedy and kind_of(tried.remedy):
        case "reasoning" | "images" as name:
            return remedies.model_copy(update={name: tried.seq})
        case "order":
            return remedies.model_copy(update={"order": True})
        case "unseen":
            return remedies.model_copy(update={"unseen": (*(remedies.unseen or ()), tried.seq)})
    return remedies
