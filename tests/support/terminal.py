"""A person's terminal: a shell in tmux, on a socket of the test's own."""

import shlex
import subprocess
import sys
import uuid

from .rig import until


class Terminal:
    def __init__(self, socket, folder, columns, **env):
        self._socket, self._name = socket, uuid.uuid4().hex[:8]
        variables = [f"{name}={value}" for name, value in {"PS1": "$ ", "LC_ALL": "C.UTF-8", **env}.items()]
        # Importing readline exports a size, which would override the terminal's own.
        shell = ["env", "-u", "COLUMNS", "-u", "LINES", *variables, "sh"]
        self._tmux("new-session", "-d", "-s", self._name, "-x", columns, "-y", 50, "-c", folder, *shell)

    def _tmux(self, *arguments):
        command = ["tmux", "-u", "-f", "/dev/null", "-S", self._socket, *map(str, arguments)]
        return subprocess.run(command, check=True, capture_output=True, encoding="utf-8").stdout

    def dawam(self, *arguments):
        """Type a command. When it ends, the screen shows `[exit N]`."""
        self.enter(f'clear; {shlex.join([sys.executable, "-P", "-m", "dawam", *arguments])}; echo "[exit $?]"')

    def type(self, text):
        self._tmux("send-keys", "-t", self._name, "-l", "--", text)

    def enter(self, line):
        self.type(line)
        self.press("Enter")

    def paste(self, text):
        self._tmux("set-buffer", "-b", self._name, "--", text)
        self._tmux("paste-buffer", "-p", "-d", "-b", self._name, "-t", self._name)

    def press(self, key):
        self._tmux("send-keys", "-t", self._name, key)

    def screen(self, *, styled=False):
        return self._tmux("capture-pane", "-p", "-J", "-t", self._name, *["-e"] * styled)

    @property
    def title(self):
        return self._tmux("display-message", "-p", "-t", self._name, "#{pane_title}")

    async def shows(self, text):
        try:
            return await until(lambda: text in (screen := self.screen()) and screen)
        except AssertionError:
            raise AssertionError(f"no {text!r} on the screen:\n{self.screen()}") from None

    def close(self):
        self._tmux("kill-session", "-t", self._name)
