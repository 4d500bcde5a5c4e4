"""A seeded campaign of faults against many sessions at once. It exits with 1 if anything is lost, doubled or stuck.

The seed fixes which faults come in which order. Their timing is the machine's.
"""

import argparse
import asyncio
import json
import logging
import os
import shutil
import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
from campaign.checks import beyond_budgets, check
from campaign.injector import WEIGHTS, FaultInjector
from campaign.model import ROOT_CALLS, TOOL, Model
from campaign.operator_faults import disk_if_possible, make_store
from campaign.sessions import PRICES, Campaign
from campaign.tree_checks import summary
from lab import Lab, kill
from temporalio.client import WorkflowExecutionStatus

import dawam
from support.provider import Provider


async def main(options):
    logging.getLogger().addHandler(logging.NullHandler())
    kinds = options.kinds.split(",") if options.kinds else list(WEIGHTS)
    kinds = [kind for kind in kinds if kind not in options.without.split(",")]
    with Lab(disk_if_possible if "full-disk" in kinds else None, default_server=options.default_server) as lab:
        model = Model(options.seed, options.slow, options.agents, lab.workspace)
        provider = lab.enter_context(Provider(model))
        lab.callback(end_commands, model)
        os.environ.update(provider.env, DAWAM_ROLLOVER_EVENTS=str(options.rollover), DAWAM_PRICES=json.dumps(PRICES))
        os.environ["DAWAM_WORKER_TIMEOUT"] = f"{options.worker_timeout:g}"
        (lab.workspace / "marking.py").write_text(TOOL)
        (lab.workspace / "effects").touch()
        (lab.workspace / "hooks").touch()
        make_store(lab.home)
        start, campaign = time.monotonic(), Campaign(lab, options, provider, await dawam.Client.connect())
        injector = FaultInjector(campaign)
        await campaign.begin()
        await injector.run([kind for kind in kinds if lab.disk or kind != "full-disk"])
        injecting = time.monotonic() - start
        await campaign.end()
        records, runs = await campaign.final_records()
        effects = Counter((lab.workspace / "effects").read_text().split())
        problems = [*campaign.problems, *check(records, effects, provider)]
        problems += [f"{run.id}: a run failed" for run in runs if run.status == WorkflowExecutionStatus.FAILED]
        injected, ending = injector.injected, time.monotonic() - start - injecting
        times = f"in {injecting:.0f} s, and {ending:.0f} s to end"
        print(f"Seed {options.seed}: {injected.total()} faults {times}: {dict(injected)}")
        report(records, runs, effects, model)
        print(*problems[:50], f"{len(problems)} problems", sep="\n")
        if problems and options.keep:
            keep(Path(options.keep), campaign, records, runs)
        return bool(problems)


def report(records, runs, effects, model):
    rollovers = sum(run.status == WorkflowExecutionStatus.CONTINUED_AS_NEW for run in runs)
    items = [item for record in records.values() for item in record.own_items]
    kinds, roots = Counter(item.kind for item in items), sum("/" not in session for session in records)
    print(
        f"{roots} sessions, {kinds['input']} inputs, {kinds['response']} turns, "
        f"{effects.total()} side effects, {rollovers} rollovers, {kinds['compaction']} compactions"
    )
    print(summary(records))
    remedies = Counter(item.remedy for item in items if item.kind == "recovery" and item.action == "keep")
    failed = sum(len(item.inputs) for item in items if item.kind == "answer" and item.state == "failed")
    print(f"{remedies.total()} remedies were kept: {dict(remedies)}. {failed} inputs failed")
    lost = sum(item.kind == "operation" and item.state == "lost" for item in items)
    print(f"{lost} operations died with their worker, and the model was told so")
    print(f"{len(model.endless & effects.keys())} commands ran until they were ended")
    beyond = beyond_budgets(records, model)
    spent = Counter(max(count, 0) for root, count in beyond.items() if records[root].budget_is_spent)
    print(f"{spent.total()} of {len(beyond)} budgets were reached. Trees by excess: {dict(sorted(spent.items()))}")
    every = records.values()
    print(
        f"Excused: {sum(len(one.losses) for one in every)} deleted histories were never sealed, with "
        f"{sum(len(one.lost) for one in every)} items, {sum(len(one.lost_ids) for one in every)} inputs and "
        f"controls, and parts of {sum(len(one.lost_calls) for one in every)} calls. "
        f"{sum(one.replies_in_flight.total() for one in every)} replies were in flight at the point of a reset"
    )


def keep(folder, campaign, records, runs):
    for worker in campaign.workers:
        kill(worker)
    with suppress(shutil.Error):  # Pipes and sockets cannot be copied.
        shutil.copytree(campaign.lab.folder, folder, dirs_exist_ok=True)
    for session, record in records.items():
        for suffix, items in {"jsonl": record.log, "lost": record.lost}.items():
            if lines := "".join(item.model_dump_json(exclude_none=True) + "\n" for item in items):
                (folder / f"{session.replace('/', '-')}.{suffix}").write_text(lines)
    lines = (f"{run.id} {run.start_time} {run.close_time} {run.status.name} {run.run_id}\n" for run in runs)
    (folder / "runs.txt").write_text("".join(sorted(lines)))


def end_commands(model):
    for process in model.commands().values():
        with suppress(psutil.NoSuchProcess):
            process.kill()


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
parser.add_argument("--seed", type=int, default=1, help="of the faults")
parser.add_argument("--faults", type=int, default=500, help="at least this many")
parser.add_argument("--turns", type=int, default=0, help="go on for at least this many turns")
parser.add_argument("--sessions", type=int, default=8, help="to begin with; forks add as many")
parser.add_argument("--every", type=int, default=4, help="model requests between two faults")
parser.add_argument("--slow", type=float, default=0.25, help="the share of calls that take seconds")
parser.add_argument("--agents", type=int, default=ROOT_CALLS["Agent"], help="a root's Agent calls for each 90 others")
parser.add_argument("--rollover", type=int, default=120, help="history events in a run")
parser.add_argument("--worker-timeout", type=float, default=4, help="seconds to notice a dead worker")
parser.add_argument("--kinds", help=f"some of {','.join(WEIGHTS)}")
parser.add_argument("--without", default="", metavar="KINDS", help="leave these out")
parser.add_argument("--default-server", action="store_true", help="give the server production's default limits")
parser.add_argument("--keep", metavar="DIR", help="after a problem, copy the server, store and logs here")
sys.exit(asyncio.run(main(parser.parse_args())))
