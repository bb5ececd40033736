"""Run the layout comparison on hosts simulated by network namespaces, with link latency.

sudo $(python scripts/run.py which python) scripts/simulate_hosts.py [--delays 0,1,20] [OPTION...]

Other options are passed to compare_partitions.py. Requires Linux, root, and Debian's iproute2,
iputils-ping, vde-switch and vde-wirefilter, which adds latency even on kernels without netem.
The host's network namespace is not modified.
"""

import argparse
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from benchmarking.hosts import run_process_group, start_tls_cluster

SCHEDULER_ADDRESS, CLIENT_ADDRESS = "10.77.0.1", "10.78.0.2"
_DISCARD_OUTPUT = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}


def get_namespace(host: str) -> str:
    return f"dist-logreg-{os.getpid()}-{host}"


def get_exec_prefix(host: str) -> list[str]:
    return ["ip", "netns", "exec", get_namespace(host)]


def run_ip_commands(host: str, *commands: str) -> None:
    batch = ["ip", "-netns", get_namespace(host), "-batch", "-"]
    subprocess.run(batch, input="\n".join(commands), text=True, check=True)


def get_worker_address(index: int) -> str:
    return f"10.77.0.{10 + index}"


def connect_to_bridge(host: str, address: str, bridge_host: str, bridge: str) -> None:
    """Connect `host` to `bridge` on `bridge_host` with a veth pair."""
    run_ip_commands(
        host, f"link add eth0 type veth peer name to-{host} netns {get_namespace(bridge_host)}"
    )
    run_ip_commands(host, f"address add {address}/24 dev eth0", "link set eth0 up")
    run_ip_commands(bridge_host, f"link set to-{host} master {bridge} up")


@contextmanager
def create_network(workers: list[str], delay: float, directory: Path) -> Iterator[None]:
    """Put the workers and the scheduler on one switch. The client reaches only the scheduler."""
    with ExitStack() as stack:
        for host in "switch", "scheduler", "client", *workers:
            subprocess.run(["ip", "netns", "add", get_namespace(host)], check=True)
            stack.callback(subprocess.run, ["ip", "netns", "delete", get_namespace(host)])
            run_ip_commands(host, "link set lo up")
        run_ip_commands("switch", "link add name lan up type bridge")
        connect_to_bridge("scheduler", SCHEDULER_ADDRESS, "switch", "lan")
        run_ip_commands(
            "scheduler",
            "link add name uplink up type bridge",
            "address add 10.78.0.1/24 dev uplink",
        )
        connect_to_bridge("client", CLIENT_ADDRESS, "scheduler", "uplink")
        run_ip_commands("client", f"route add {SCHEDULER_ADDRESS} via 10.78.0.1")
        for index, host in enumerate(workers):
            # Traffic passes through wirefilter even at zero delay, so only the delay varies.
            host_tap = f"near{index}"
            lan_tap = f"far{index}"
            socket_directory = directory / f"wire{index}"
            run_ip_commands("switch", f"link add name {host} up type bridge")
            for tap, bridge in (host_tap, host), (lan_tap, "lan"):
                run_ip_commands(
                    "switch", f"tuntap add {tap} mode tap", f"link set {tap} master {bridge} up"
                )
            connect_to_bridge(host, get_worker_address(index), "switch", host)
            hub_command = "vde_switch", "--hub", "--tap", host_tap, "--sock", socket_directory
            stack.enter_context(
                run_process_group(
                    *get_exec_prefix("switch"),
                    *hub_command,
                    stdin=subprocess.PIPE,
                    **_DISCARD_OUTPUT,
                )
            )
            wait_for_socket(socket_directory / "ctl")
            delay_command = (
                "wirefilter",
                "-v",
                f"{socket_directory}:tap://{lan_tap}",
                "-d",
                str(delay),
            )
            stack.enter_context(
                run_process_group(
                    *get_exec_prefix("switch"),
                    *delay_command,
                    stdin=subprocess.PIPE,
                    **_DISCARD_OUTPUT,
                )
            )
        yield


def wait_for_socket(path: Path) -> None:
    deadline = time.monotonic() + 10
    while not path.exists():
        if time.monotonic() > deadline:
            sys.exit("error: vde_switch did not start")
        time.sleep(0.02)


def measure_round_trip(host: str, address: str) -> str:
    command = [*get_exec_prefix(host), "ping", "-q", "-c", "5", "-i", "0.2", "-w", "5", address]
    match = re.search(
        r"= ([\d.]+)/", subprocess.run(command, capture_output=True, text=True).stdout
    )
    return f"{match[1]} ms" if match else "unreachable"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("--hosts", type=int, default=4, choices=range(2, 31), metavar="N")
    parser.add_argument(
        "--delays", default="0,1,20", help="one-way delays of each worker's link, in ms"
    )
    parser.add_argument("--out", type=Path, default=Path("comparison"))
    arguments, forwarded_arguments = parser.parse_known_args()
    missing_programs = [
        name for name in ("ip", "ping", "vde_switch", "wirefilter") if not shutil.which(name)
    ]
    if os.geteuid() or missing_programs:
        parser.error(f"this script requires {', '.join(missing_programs) or 'root'}")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # ExitStack then deletes the namespaces
    workers = [f"worker{index}" for index in range(arguments.hosts)]
    for delay in map(float, arguments.delays.split(",")):
        with ExitStack() as stack:
            directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            stack.enter_context(create_network(workers, delay, directory))
            round_trips = (
                measure_round_trip(host, get_worker_address(0))
                for host in ("scheduler", workers[1], "client")
            )
            template = "round trip to a worker from the scheduler {}, a worker {}, the client {}"
            print(f"Delay {delay:g} ms:", template.format(*round_trips), flush=True)
            hosts = (
                list(map(get_exec_prefix, workers)),
                get_exec_prefix("scheduler"),
                SCHEDULER_ADDRESS,
            )
            cluster = stack.enter_context(start_tls_cluster(directory, *hosts))
            script = sys.executable, Path(__file__).with_name("compare_partitions.py")
            options = "--scheduler", cluster.address, "--out", arguments.out / f"delay-{delay:g}"
            command = (
                *get_exec_prefix("client"),
                *cluster.client_prefix,
                *script,
                *options,
                *forwarded_arguments,
            )
            subprocess.run(command, check=True)


if __name__ == "__main__":
    main()
