"""The few etcd requests that membership needs, with fail-over between endpoints, TLS and login."""

from __future__ import annotations

import base64
import contextlib
import json
import os
import ssl
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

import attrs

from launchlib.errors import HostError, SpecError
from launchlib.spec.elastic import Etcd

# gRPC status codes: invalid argument, permission denied, unauthenticated.
_REFUSALS = (3, 7, 16)
_STALE_LOGIN = ("invalid auth token", "user name is empty", "revision of auth store is old")


class EtcdError(HostError):
    """No endpoint served a request. ``refused`` means that trying again will not help."""

    refused = False


class _Failure(Exception):
    def __init__(self, why: str, refused: bool = False) -> None:
        super().__init__(why)
        self.refused = refused


@attrs.frozen
class Entry:
    value: bytes
    created: int  # These two are revisions.
    modified: int


@attrs.frozen
class Snapshot:
    """Every key of a folder at one revision, oldest first, named without the folder."""

    revision: int
    entries: Mapping[str, Entry]


class Client:
    """One folder of an etcd cluster. For one thread at a time; each request has a time limit."""

    def __init__(self, etcd: Etcd, folder: str, timeout: float) -> None:
        try:
            import etcd3gw
        except ImportError as error:
            raise SpecError("Elastic(etcd=...) needs etcd3gw: pip install 'launchlib[etcd]'") from error
        ca, cert, key = (path and os.path.expanduser(path) for path in (etcd.ca, etcd.cert, etcd.key))
        _check_pem_files(ca, cert, key)
        self._etcd = etcd
        self._prefix = folder + "/"
        self._gateways: dict[str, Any] = {}  # The one that answered last is first.
        for url in etcd.endpoints:
            parts = urlsplit(url)
            gateway = etcd3gw.client(
                str(parts.hostname),
                int(parts.port or 0),
                protocol=parts.scheme,
                timeout=timeout,
                api_path="/v3/",
            )
            # Otherwise http_proxy diverts the requests, and REQUESTS_CA_BUNDLE overrides the user's ca.
            gateway.session.trust_env = False
            gateway.session.verify = ca or True
            if parts.scheme == "https" and not ca:
                # By itself requests trusts only certifi: neither the system's store nor SSL_CERT_FILE.
                adapter: Any = gateway.session.get_adapter(url)
                adapter.init_poolmanager(1, 1, ssl_context=ssl.create_default_context())
            gateway.session.cert = (cert, key) if cert and key else cert
            self._gateways[url] = gateway

    @property
    def endpoint(self) -> str:
        """The endpoint in use."""
        return next(iter(self._gateways))

    def close(self) -> None:
        for gateway in self._gateways.values():
            gateway.session.close()

    def read(self) -> Snapshot:
        """A linearizable read: only a member that has a quorum can answer it."""
        reply = self._request("kv/range", self._range(self._prefix))
        entries = {
            base64.b64decode(kv["key"]).decode(errors="replace").removeprefix(self._prefix): Entry(
                base64.b64decode(kv.get("value", "")), int(kv["create_revision"]), int(kv["mod_revision"])
            )
            for kv in sorted(reply.get("kvs", ()), key=lambda kv: int(kv["create_revision"]))
        }
        return Snapshot(int(reply["header"]["revision"]), entries)

    def put(self, values: Mapping[str, tuple[bytes, int]]) -> None:
        """Write several keys at once, each as ``(value, lease)``; lease 0 is for ever."""
        self._request("kv/txn", {"success": [self._put(key, *entry) for key, entry in values.items()]})

    def swap(self, seen: Snapshot, key: str, value: bytes, *, clear: str | None = None) -> None:
        """Write ``key`` and empty the subfolder ``clear``, unless any key was written since ``seen``.

        Read again to learn what happened: even a request that timed out may have been carried out.
        """
        unchanged = {"target": "MOD", "result": "LESS", "mod_revision": seen.revision + 1}
        actions = [self._put(key, value, 0)]
        if clear:
            actions.append({"request_delete_range": self._range(f"{self._prefix}{clear}/")})
        self._request("kv/txn", {"compare": [self._range(self._prefix) | unchanged], "success": actions})

    def delete(self, key: str) -> None:
        self._request("kv/deleterange", {"key": _encode(self._prefix + key)})

    def grant(self, seconds: int) -> int:
        return int(self._request("lease/grant", {"TTL": seconds})["ID"])

    def refresh(self, lease: int) -> bool:
        """False if the lease has expired."""
        return int(self._request("lease/keepalive", {"ID": lease})["result"].get("TTL", 0)) > 0

    def revoke(self, lease: int) -> None:
        self._request("kv/lease/revoke", {"ID": lease})

    def _put(self, key: str, value: bytes, lease: int) -> dict[str, Any]:
        return {"request_put": {"key": _encode(self._prefix + key), "value": _encode(value), "lease": lease}}

    @staticmethod
    def _range(prefix: str) -> dict[str, Any]:
        return {"key": _encode(prefix), "range_end": _encode(prefix[:-1] + "0")}  # "0" follows "/".

    def _request(self, path: str, body: Mapping[str, Any]) -> Any:
        failures: dict[str, _Failure] = {}
        for url, gateway in list(self._gateways.items()):
            try:
                return self._post_logged_in(gateway, path, body)
            except _Failure as failure:
                failures[url] = failure
                self._gateways[url] = self._gateways.pop(url)
        error = EtcdError({f"etcd at {url}": str(failure) for url, failure in failures.items()})
        error.refused = all(failure.refused for failure in failures.values())
        raise error

    def _post_logged_in(self, gateway: Any, path: str, body: Mapping[str, Any]) -> Any:
        """Log in when etcd asks for it, which covers the first request, an expired token and a restart."""
        try:
            return _post(gateway, path, body)
        except _Failure as failure:
            if self._etcd.user is None or not any(text in str(failure) for text in _STALE_LOGIN):
                raise
        gateway.session.headers.pop("Authorization", None)
        login = {"name": self._etcd.user, "password": self._etcd.password}
        gateway.session.headers["Authorization"] = _post(gateway, "auth/authenticate", login)["token"]
        return _post(gateway, path, body)


def _post(gateway: Any, path: str, body: Mapping[str, Any]) -> Any:
    from etcd3gw.exceptions import Etcd3Exception

    try:
        reply = gateway.post(gateway.get_url(path), json=body)
    except Etcd3Exception as error:
        raise _explain(error.detail_text or str(error)) from None
    except (OSError, ValueError) as error:  # etcd3gw lets through a reply that is cut short or not JSON.
        raise _explain(str(error)) from None
    if not isinstance(reply, dict) or not reply.keys() & {"header", "result"}:
        raise _explain(json.dumps(reply))  # A streamed reply carries its error under status 200.
    return reply


def _explain(text: str) -> _Failure:
    with contextlib.suppress(ValueError, KeyError, TypeError, AttributeError):
        reply = json.loads(text)
        # A stream nests its status in "error". Elsewhere that field is text, and gone from etcd 3.6 on.
        reply = reply["error"] if isinstance(reply.get("error"), dict) else reply
        if reply.get("code", reply.get("grpc_code")) not in _REFUSALS:
            return _Failure(reply["message"])
        advice = "give Etcd(user=..., password=...) of a user who may read and write /launchlib/"
        return _Failure(f"{reply['message']}; {advice}", refused=True)
    if "CommonName" in text:
        return _Failure("with authentication on, etcd needs a client certificate without a CN", refused=True)
    if "SSLError" in text:
        detail = text[text.rindex("SSLError") :]
        refused = any(word in detail for word in ("CERTIFICATE", "UNKNOWN_CA", "WRONG_VERSION"))
        return _Failure(f"TLS failed; check the scheme, ca, cert and key: {detail}", refused)
    for symptom in ("Connection refused", "timed out"):
        if symptom in text:
            return _Failure(f"{symptom.lower()}; check that etcd is running and listens there")
    return _Failure(f"{text.strip()[:300]}; check that this is etcd's client port, and http against https")


def _check_pem_files(ca: str | None, cert: str | None, key: str | None) -> None:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    what = f"ca {ca!r}"
    try:
        if ca:
            context.load_verify_locations(ca)
        if cert:
            what = f"cert {cert!r} with key {key!r}"
            context.load_cert_chain(cert, key, password="")  # Never prompt on the terminal.
    except OSError as error:
        raise SpecError(f"Etcd: cannot load {what}: {error}; give PEM files without a passphrase") from None


def _encode(data: str | bytes) -> str:
    return base64.b64encode(data.encode() if isinstance(data, str) else data).decode()
