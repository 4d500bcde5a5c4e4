"""What the work costs the server, by the server's own metrics, so that every contender is counted in the same way.

The metric `action` is the one that Temporal gives for estimating a bill of its Cloud. It counts starts, signals,
updates, queries, timers, activities and their retries, each heartbeat that arrives, and once for each workflow task
all its local activities. Polls, descriptions and reads of history are free.
"""

import re
import subprocess
import sys
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import psutil

from dawam import embedded

SAMPLE = re.compile(r"^(service_requests|action)\{(.*)\} (\S+)$", re.MULTILINE)
FETCH = "import sys, urllib.request; sys.stdout.buffer.write(urllib.request.urlopen(sys.argv[1]).read())"


@dataclass
class Reading:
    requests: Counter
    actions: Counter
    server_cpu: float
    process_cpu: float
    other_cpu: Counter

    def __sub__(self, earlier):
        return Reading(*(vars(self)[name] - value for name, value in vars(earlier).items()))


class Meter:
    def __init__(self, lab, process, **others):
        """`others` are further processes whose CPU is read, by name."""
        self.lab, self.process, self.others, self.own_cpu = lab, process, others, 0

    def read(self):
        """The totals so far. The CPU that the server spends on reporting them is left out."""
        before = self._server_cpu()
        others = Counter({name: cpu_seconds(process) for name, process in self.others.items()})
        reading = Reading(Counter(), Counter(), before - self.own_cpu, cpu_seconds(self.process), others)
        text = self._metrics()
        self.own_cpu += self._server_cpu() - before
        for metric, pairs, value in SAMPLE.findall(text):
            labels = dict(re.findall(r'(\w+)="([^"]*)"', pairs))
            if labels["service_name"] != "frontend" or labels["namespace"] == "temporal_system":
                continue
            if metric == "action":
                reading.actions[re.sub("^(grpc|command|message)_", "", labels["action_type"])] += float(value)
            else:
                reading.requests[labels["operation"]] += float(value)
        return reading

    def _server_cpu(self):
        """The CPU time includes that of the server's relay and gate."""
        server = psutil.Process(self.lab.server.pid)
        in_front = server.parents()[:2] if embedded.is_private(self.lab.folder / "server") else []
        return sum(map(cpu_seconds, [server, *in_front]))

    def _metrics(self):
        """A private server's metrics are served only inside its network namespace."""
        folder, pid = self.lab.folder / "server", self.lab.server.pid
        # The server prints the address a moment after it has begun to answer.
        while not (printed := re.search(r"http://\S+/metrics", (folder / "server.log").read_text())):
            time.sleep(0.1)
        url = printed[0]
        command = [sys.executable, "-I", "-S", "-c", FETCH, url.replace("localhost", "127.0.0.1")]
        if embedded.is_private(folder):
            user = [] if Path(f"/proc/{pid}/ns/user").samefile("/proc/self/ns/user") else ["--user"]
            command = ["nsenter", f"--target={pid}", *user, "--net", "--preserve-credentials", *command]
        return subprocess.check_output(command, text=True)


def cpu_seconds(process):
    """The CPU time includes that of the child processes that have been waited for."""
    return sum(psutil.Process(process.pid).cpu_times()[:4])
