"""An application's workflow, written as a user would: Temporal's sandbox imports this file anew for each run."""

import asyncio

from pydantic import BaseModel, field_validator
from temporalio import workflow

import dawam
from dawam.workflow import ask


class Refund(BaseModel):
    amount: int

    @field_validator("amount")
    @classmethod
    def _within_the_limit(cls, amount):
        if amount > 100:
            raise ValueError("over the limit")
        return amount


@workflow.defn
class Order:
    @workflow.run
    async def run(self, asks: list[dict], catches: bool) -> list:
        return await asyncio.gather(*(self._ask(catches, **one) for one in asks))

    async def _ask(self, catches, session, text, times=1, typed=False, input_id=None, **settings):
        options = {name: dawam.Settings(**given) for name, given in settings.items()}
        try:
            answer = await ask(session, text * times, input_id=input_id, output=Refund if typed else None, **options)
        except dawam.UsageError as error:
            if not catches:
                raise
            return error.message
        return (
            answer.output.amount
            if typed
            else [answer.state, answer.text, *(one.to_json().decode() for one in answer.files)]
        )
