"""The `dawam` command, on a machine with a name that says nothing of this one."""

import runpy
import socket

if __name__ == "__main__":
    socket.gethostname = lambda: "stored"
    runpy.run_module("dawam", run_name="__main__")
