"""Reading stored histories, and replaying them on today's workflow."""

from pathlib import Path
from urllib.parse import unquote

import pytest
from temporalio.client import WorkflowHistory
from temporalio.worker import Replayer

from dawam import Result, Work
from dawam.store.blobs.base import FolderStore
from dawam.store.blobs.codec import data_converter
from dawam.translators.registry import Registry
from dawam.translators.tools.bash import BashTranslator
from dawam.translators.tools.files import ViewImageTranslator
from dawam.workflows.interceptor import SessionInterceptor
from dawam.workflows.relay import Relay
from dawam.workflows.session import Session


class OtherBash(BashTranslator):
    def plan(self, call):
        return [Work(type="other", input="one"), Work(type="other", input="two")]

    def format(self, outcomes):
        return Result(text="formatted in another way")


REGISTRIES = {
    "same": Registry([BashTranslator(), ViewImageTranslator()]),
    "other translator and policy": Registry([OtherBash()], {"*": "ask"}),
    "no tools": Registry(),
}
REGISTRY_CASES = [name if name == "same" else pytest.param(name, marks=pytest.mark.slow) for name in REGISTRIES]


def archives(scene="*"):
    """Each release's recording of a scene."""
    found = sorted(Path(__file__).parent.glob(f"*-paths/{scene}.*"))
    assert found
    return found


def scene_of(archive):
    return archive.name.partition(".")[0]


def release_of(archive):
    return archive.parent.name.removesuffix("-paths")


def runs(folder, session="*"):
    paths = sorted((folder / "histories").glob(f"{session}.*.json"))
    assert paths
    return [WorkflowHistory.from_json(unquote(path.name.partition(".")[0]), path.read_text()) for path in paths]


def replayer(folder, registry=REGISTRIES["same"], **options):
    return Replayer(
        workflows=[Session, Relay],
        data_converter=data_converter(FolderStore(folder / "store"), None),
        interceptors=[SessionInterceptor(registry)],
        build_id="dawam",
        **options,
    )
