"""How the client reads a real etcd's refusals, and whom it trusts."""

import contextlib
import shutil
import subprocess

import pytest
from support.etcd import EtcdCluster, with_replies_of_3_6

from launchlib.elastic.client import Client, EtcdError


def write_and_read(spec, folder="/launchlib/job"):
    with contextlib.closing(Client(spec, folder, timeout=20)) as client:
        lease = client.grant(60)
        client.put({"key": (b"value", lease)})
        return client.refresh(lease) and client.read().entries["key"].value


def test_a_refusal_is_final_and_any_other_error_is_not(tmp_path):
    with EtcdCluster(tmp_path, auth=True) as etcd, with_replies_of_3_6(etcd) as newer:
        for endpoint in etcd.endpoints[0], newer:
            spec = etcd.spec([endpoint])
            assert write_and_read(spec) == b"value"
            with pytest.raises(EtcdError, match=r"invalid user ID or password; give Etcd\(user=") as password:
                write_and_read(etcd.spec([endpoint], password="wrong"))
            with pytest.raises(EtcdError, match=r"permission denied; give Etcd\(user=") as folder:
                write_and_read(spec, "/elsewhere")
            with (
                contextlib.closing(Client(spec, "/launchlib/job", timeout=20)) as client,
                pytest.raises(EtcdError, match=r"etcdserver: requested lease not found$") as lease,
            ):
                client.put({"key": (b"", 1)})
            assert [error.value.refused for error in (password, folder, lease)] == [True, True, False]


def test_without_a_ca_the_systems_trust_counts(tmp_path, monkeypatch):
    """The two variables move OpenSSL's default file and folder, which are the system's store."""
    with EtcdCluster(tmp_path, tls=True) as etcd:
        store = tmp_path / "store"
        store.mkdir()
        ca = shutil.copy(etcd.spec().ca, store)
        subprocess.run(["openssl", "rehash", store], check=True)
        with pytest.raises(EtcdError, match="CERTIFICATE_VERIFY_FAILED"):
            write_and_read(etcd.spec(ca=None))
        for name, value in ("SSL_CERT_FILE", ca), ("SSL_CERT_DIR", str(store)):
            with monkeypatch.context() as patch:
                patch.setenv(name, value)
                assert write_and_read(etcd.spec(ca=None)) == b"value"
                with pytest.raises(EtcdError, match="CERTIFICATE_VERIFY_FAILED"):
                    write_and_read(etcd.spec(ca=etcd.folder / "named.crt"))  # A given ca stands alone.
