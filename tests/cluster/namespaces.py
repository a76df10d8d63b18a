"""Hosts that are network namespaces on one bridge, with a remote shell that Open MPI can use."""

import contextlib
import subprocess

import pytest

HOLD = "hostname {}; ip link set lo up; echo; exec sleep 3000"


def address(name):
    return f"10.77.0.{int(name[1:]) + 1}"


class Hosts:
    """The hosts are h1, h2 and so on. The launcher runs on h0, which has the bridge."""

    def __init__(self, folder, holders):
        self.folder, self.holders = folder, holders
        self.names = list(holders)[1:]
        for name, holder in holders.items():
            holder.stdout.readline()
            (folder / name).write_text(str(holder.pid))
        self.on("h0", "ip link add hub type bridge; ip link set hub up")
        self.on("h0", f"ip address add {address('h0')}/24 dev hub")
        for name in self.names:
            self.on("h0", f"ip link add {name} type veth peer name wire netns {holders[name].pid}")
            self.on("h0", f"ip link set {name} master hub up")
            self.on(name, f"ip address add {address(name)}/24 dev wire; ip link set wire up")
        agent = folder / "remote-shell"
        agent.write_text(
            f'#!/bin/sh\n[ -e {folder}/"$1".hung ] && exec sleep 600\n'
            f'pid=$(cat {folder}/"$1") || exit 255\nshift\nexec nsenter -t"$pid" -n -u sh -c "$*"\n'
        )
        agent.chmod(0o755)
        head = ["nsenter", f"-t{holders['h0'].pid}", "-n", "-u"]
        self.enter = [*head, "env", f"OMPI_MCA_plm_rsh_agent={agent}"]

    def on(self, name, line):
        pid = self.holders[name].pid
        subprocess.run(["nsenter", f"-t{pid}", "-n", "sh", "-ec", line], check=True)


@contextlib.contextmanager
def hosts(folder, count):
    if subprocess.run(["unshare", "-nu", "true"], capture_output=True).returncode != 0:
        pytest.skip("this user cannot make namespaces")
    names = [f"h{at}" for at in range(count + 1)]
    lines = {name: ["unshare", "-nu", "sh", "-c", HOLD.format(name)] for name in names}
    holders = {name: subprocess.Popen(it, stdout=subprocess.PIPE) for name, it in lines.items()}
    try:
        yield Hosts(folder, holders)
    finally:
        for holder in holders.values():
            holder.kill()
            holder.wait()
