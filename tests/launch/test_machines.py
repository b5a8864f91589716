"""Two trainers and a server, each in a network namespace of its own, joined by a bridge."""

import os
import signal
import subprocess
import time
from contextlib import ExitStack

import pytest

from tests.jobs import Job, until
from tests.runs import assert_same_curve, command, metrics

pytestmark = pytest.mark.integration

SERVER, OPTIONS = (
    3,
    "train ctr --batch 64 --steps 100000 --precision fp64 --device cpu --eval-every 0",
)


class Network:
    """Host n has the address 192.0.2.n. Nothing is made outside the namespaces."""

    def __init__(self, stack):
        self._stack, self._holders = stack, {}
        self._hold(0, ["unshare", "--user", "--map-root-user", "--net"])
        self.ip(0, "link add bridge0 up type bridge")
        for host in (1, 2, SERVER):
            self._hold(host, [*self.inside(0), "unshare", "--net"])
            peer = f"peer name eth0 netns {self._holders[host]}"
            self.ip(0, f"link add port{host} up master bridge0 type veth {peer}")
            for step in (
                "link set lo up",
                f"addr add 192.0.2.{host}/24 dev eth0",
                "link set eth0 up",
            ):
                self.ip(host, step)

    def _hold(self, host, prefix):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        holder = subprocess.Popen([*prefix, "sh", "-c", "echo; read line"], **pipes)
        self._stack.enter_context(holder)
        if not holder.stdout.readline():
            raise OSError(holder.stderr.read().decode())
        self._holders[host] = holder.pid

    def inside(self, host):
        return ["nsenter", f"--target={self._holders[host]}", "-U", "-n", "--preserve-credentials"]

    def ip(self, host, words):
        done = subprocess.run(
            [*self.inside(host), "ip", *words.split()], capture_output=True, timeout=20
        )
        if done.returncode:
            raise OSError(done.stderr.decode())

    def link(self, host, up):
        self.ip(0, f"link set port{host} {'master bridge0' if up else 'nomaster'}")


@pytest.fixture
def network():
    with ExitStack() as stack:
        try:
            made = Network(stack)
        except OSError as error:
            pytest.skip(f"network namespaces cannot be made here: {error}")
        yield made


def test_run_across_machines_outlasts_short_cuts_and_resumes_after_a_long_one(network, tmp_path):
    out, environment = tmp_path / "run", {**os.environ, "SHOAL_TOKEN": "between namespaces"}

    def on_host(host, *parts):
        log = tmp_path / f"{host}.log"
        return stack.enter_context(Job(log, *parts, prefix=network.inside(host), env=environment))

    def trainers():
        launcher = "torch.distributed.run --nnodes 2 --master-addr 192.0.2.1 --node-rank"
        options = f"-m shoal {OPTIONS} --servers 192.0.2.3:8815 --timeout 12 --checkpoint-every 5"
        return [
            on_host(host, launcher, str(host - 1), options, "--insecure --out", out)
            for host in (1, 2)
        ]

    with ExitStack() as stack:
        server = on_host(SERVER, "shoal serve --host 192.0.2.3 --insecure")
        until(lambda: "Serving" in server.output)
        first, second = trainers()
        for host in (SERVER, 2):
            first.reach(out, 10)
            network.link(host, up=False)
            time.sleep(1)
            network.link(host, up=True)
        first.reach(out, 10)
        network.link(2, up=False)
        assert first.wait() and second.wait()
        assert "shoal: rank 1 (on " in first.output and "does not answer" in first.output
        network.link(2, up=True)
        first, second = trainers()
        first.reach(out, 10)
        second.rank(1).send_signal(signal.SIGTERM)
        until(lambda: "stopped by SIGTERM" in first.output)
    assert "Resuming after step" in first.output
    last = metrics(out)[-1]["step"] + 1
    for folder in (out, tmp_path / "alone"):
        command(OPTIONS, f"--stop-at {last} --eval-every {last} --out", folder)
    assert_same_curve(out, tmp_path / "alone")
