"""The variables that DGL reads. Their order is that of DGL's own launcher, which tools compare as text."""

from __future__ import annotations

from launchlib import Place

Variables = dict[str, str | int]


def for_both(clients: int, parts: str, ips: str, servers: int, formats: str) -> Variables:
    return {
        "DGL_NUM_CLIENT": clients,
        "DGL_CONF_PATH": parts,
        "DGL_IP_CONFIG": ips,
        "DGL_NUM_SERVER": servers,
        "DGL_GRAPH_FORMAT": formats,
    }


def for_servers(both: Variables, samplers: int, threads: int | str) -> Variables:
    return {"DGL_ROLE": "server", "DGL_NUM_SAMPLER": samplers, "OMP_NUM_THREADS": threads, **both}


def for_trainers(both: Variables, samplers: int, threads: int | str, group: int = 0) -> Variables:
    return {
        "DGL_DIST_MODE": "distributed",
        "DGL_ROLE": "client",
        "DGL_NUM_SAMPLER": samplers,
        **both,
        "OMP_NUM_THREADS": threads,
        "DGL_GROUP_ID": group,
    }


def server_id(place: Place) -> Variables:
    return {"DGL_SERVER_ID": place.rank}


def python_path(folders: str | None) -> Variables:
    return {"PYTHONPATH": folders} if folders else {}
