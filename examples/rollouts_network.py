"""Run rollouts.py on three simulated machines, which share no folder of weights.

    python examples/rollouts_network.py

The first machine trains, and serves its channel. The second follows that channel with float-array.
The third runs `float-array mirror`, and plain_engine.py on the mirrored folder. Each machine is a
Linux network namespace with a private working folder. That needs the programs `unshare`, `nsenter`
and `ip`, and permission to create user namespaces. Otherwise all processes use loopback.
"""

import argparse
import os
import re
import secrets
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from queue import SimpleQueue
from threading import Thread

EXAMPLES = Path(__file__).resolve().parent
TRAINER_ADDRESS = "10.0.0.1"  # on a bridge that exists only inside the trainer's namespace


class Machines:
    """Creates the simulated machines, runs programs on them, and stops those programs at exit."""

    def __init__(self, stack: ExitStack) -> None:
        self._stack = stack
        self._scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.lines = SimpleQueue[str | None]()  # the programs' output, and None when one exits

    def _spawn(self, *command: str) -> subprocess.Popen[str]:
        pipe = subprocess.PIPE
        process = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True)
        self._stack.callback(process.wait)
        self._stack.callback(process.kill)
        return process

    def _namespace(self, *unshare: str) -> tuple[int, list[str]]:
        """Create a machine, and return its process ID and the command prefix that enters it."""
        script = 'mount -t tmpfs none "$0" && cd "$0" && echo ready && exec cat'
        holder = self._spawn(*unshare, "--net", "--mount", "sh", "-c", script, str(self._scratch))
        if holder.stdout is None or not holder.stdout.readline():
            raise OSError("unshare failed")
        enter = ["--user", "--preserve-credentials", "--net", "--mount", "--wd"]
        return holder.pid, ["nsenter", "--target", str(holder.pid), *enter]

    def isolated(self) -> list[list[str]]:
        """Return a command prefix for each of three machines that a bridge connects."""

        def ip(machine: list[str], *commands: str) -> None:
            script = "\n".join([*commands, "link set lo up\n"])
            subprocess.run([*machine, "ip", "-batch", "-"], input=script, text=True, check=True)

        machines = [trainer := self._namespace("unshare", "--user", "--map-root-user")[1]]
        address = f"address add {TRAINER_ADDRESS}/24 dev hub"
        ip(trainer, "link add hub type bridge", address, "link set hub up")
        for host in (2, 3):
            pid, machine = self._namespace(*trainer, "unshare")
            cable = f"link add port{host} type veth peer name eth0 netns {pid}"
            ip(trainer, cable, f"link set port{host} master hub up")
            ip(machine, f"address add 10.0.0.{host}/24 dev eth0", "link set eth0 up")
            machines.append(machine)
        return machines

    def on_loopback(self) -> list[list[str]]:
        """Return a command prefix for each of three working folders on this machine."""
        script = 'mkdir -p "$0" && cd "$0" && exec "$@"'
        return [["sh", "-c", script, str(self._scratch / name)] for name in "abc"]

    def python(self, machine: list[str], *arguments: object) -> None:
        """Start Python on a machine, and forward its output to `lines`."""
        process = self._spawn(*machine, sys.executable, *map(str, arguments))

        def forward() -> None:
            for line in process.stdout or ():
                self.lines.put(line)
            self.lines.put(None)

        Thread(target=forward, daemon=True).start()


def local_folder(model: str) -> str:
    """Download a model now, because the simulated machines cannot reach the hub."""
    if os.path.isdir(model):
        return os.path.abspath(model)
    from huggingface_hub import snapshot_download

    return str(snapshot_download(model, allow_patterns=["model.safetensors", "*.json", "*.txt"]))


def main() -> None:
    parser = argparse.ArgumentParser(description=str(__doc__).splitlines()[0])
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--versions", type=int, default=3, help="how many each follower must see")
    parser.add_argument("--loopback", action="store_true", help="create no namespaces")
    args = parser.parse_args()
    rollouts = [EXAMPLES / "rollouts.py", "--model", local_folder(args.model), "--steps", 10**9]
    os.environ["FLOAT_ARRAY_TOKEN"] = secrets.token_urlsafe()
    os.environ |= {"no_proxy": TRAINER_ADDRESS, "OMP_NUM_THREADS": "1"}

    with ExitStack() as stack:
        machines = Machines(stack)
        prefixes, host = machines.on_loopback(), "127.0.0.1"
        try:
            if not args.loopback:
                prefixes, host = machines.isolated(), TRAINER_ADDRESS
        except (OSError, subprocess.CalledProcessError) as error:
            print(f"No network namespaces ({error}), so all processes use loopback.")
        trainer, follower, engine = prefixes
        # The pause leaves the processor to the followers, since this is really one machine.
        machines.python(trainer, *rollouts, "--place", "live", "--serve", f"{host}:0", "--pause", 1)
        machines.python(engine, EXAMPLES / "plain_engine.py", "model/latest")
        seen = Counter({"follower": 0, "engine": 0})
        while min(seen.values()) < args.versions:
            if (line := machines.lines.get()) is None:
                sys.exit("A process has failed. See its error above.")
            print(line, end="", flush=True)
            if serving := re.match(r"trainer: serving at (\S+)", line):
                mirror = ["-m", "float_array", "mirror", serving[1], "model", "--keep", 4]
                machines.python(engine, *mirror)
                machines.python(follower, *rollouts, "--follow", serving[1])
            elif checked := re.match(r"(follower|engine): version \d+, same digest", line):
                seen[checked[1]] += 1


if __name__ == "__main__":
    main()
