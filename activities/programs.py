"""Finding the programs that Dawam itself runs, and fetching one from conda-forge into the user's cache."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from dawam.store.blobs.disk import sync
from dawam.store.locks import locked


def path_outside(workspace: Path) -> str:
    """PATH without the folders in which a command could plant a program, such as node_modules/.bin."""
    folders = [Path(one) for one in os.get_exec_path() if Path(one).is_absolute()]
    outside = [one for one in folders if not (one.is_relative_to(workspace) or one.resolve().is_relative_to(workspace))]
    return os.pathsep.join(map(str, outside))


def cache_folder() -> Path:
    import platformdirs

    return platformdirs.user_cache_path("dawam")


def fetched(title: str, package: str, part: str, name: str) -> Path:
    """Return the cached file or folder `name`, fetching it first if necessary. Raises OSError.

    `part` is its path inside the conda package's installation, and `title` names it in the progress message.
    """
    target = cache_folder() / name
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        with locked(target.with_name("fetch.lock")):
            if not target.exists():
                print(f"Fetching {title} from conda-forge into {target.parent} (once)...", file=sys.stderr, flush=True)
                _fetch(package, part, target)
    return target


def _fetch(package: str, part: str, target: Path) -> None:
    for abandoned in target.parent.glob("fetching-*"):
        shutil.rmtree(abandoned, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix="fetching-", dir=target.parent) as scratch:
        # rattler gets its own process: it needs an event loop, and its threads can crash an interpreter at exit.
        command = [sys.executable, "-P", "-m", __name__, package, scratch]
        child = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True)
        if child.returncode:
            raise OSError(" ".join(child.stdout.split()) or f"exit status {child.returncode}")
        installed = Path(scratch, "prefix", part)
        sync(installed, *(path for path in installed.rglob("*") if path.is_file()))
        installed.replace(target)


async def _install(package: str, scratch: Path) -> None:
    import rattler

    client = rattler.Client([rattler.networking.RetryMiddleware(2)])
    gateway = rattler.Gateway(cache_dir=scratch / "index", client=client, show_progress=True)
    machine = rattler.VirtualPackage.detect()
    records = await rattler.solve(["conda-forge"], [package], gateway, virtual_packages=machine)
    await rattler.install(records, scratch / "prefix", cache_dir=scratch / "packages", client=client)


if __name__ == "__main__":
    import asyncio

    try:
        asyncio.run(_install(sys.argv[1], Path(sys.argv[2])))
    except (Exception, KeyboardInterrupt) as problem:
        print(problem, flush=True)
        os._exit(1)
    os._exit(0)
