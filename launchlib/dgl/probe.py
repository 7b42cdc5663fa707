"""Runs on each host as ``python -c``, and prints why DGL could not start there. Standard library only."""

from __future__ import annotations

import errno
import json
import os
import socket
import sys


def port_problem(address: str, port: int) -> str:
    with socket.socket() as server:
        # As DGL's servers do, so that the last job's closed connections are not in the way.
        server.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            server.bind((address, port))
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                return f"the server port {port} is in use. End what holds it, or name another in ip_config"
            return f"no server can listen on {address}:{port} ({error.strerror}). Check ip_config"
    return ""


def ip_config_problem(path: str, nodes: list[tuple[str, int]], default_port: int) -> str:
    """DGL reads each host's own copy. It stops at the first line that it does not understand, and hangs."""
    with open(path, encoding="ascii", errors="replace") as file:
        lines = [line.split() for line in file.read().rstrip().split("\n")]
    for number in range(max(len(lines), len(nodes))):
        address, port = nodes[number] if number < len(nodes) else ("", 0)
        words = lines[number] if number < len(lines) else []
        if words != [address, str(port)] and (words, port) != ([address], default_port):
            return (
                f"DGL would misread line {number + 1} of {path}. Keep the same file on every host, "
                "as plain ASCII with no byte order mark, comments or blank lines"
            )
    return ""


def problem(
    ip_config: str, part_config: str, servers: int, nodes: list[tuple[str, int]], default_port: int
) -> str:
    for path in (ip_config, part_config):
        if not os.path.isfile(path):
            return f"there is no {path} in {os.getcwd()}. Copy the workspace to every host"
    address, first = nodes[int(os.environ["NODE_RANK"])]
    ports = (port_problem(address, first + index) for index in range(servers))
    return ip_config_problem(ip_config, nodes, default_port) or next(filter(None, ports), "")


if __name__ == "__main__":
    print(problem(*json.loads(sys.argv[1])))
