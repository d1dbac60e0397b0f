import socket
import ssl
import sys
from contextlib import suppress

import dask.config
import pytest
from distributed import Client, Security
from distributed.comm import get_address_host_port
from support import output

from jobqueue import LocalQueueCluster, OptionError
from jobqueue.access import loader


def computes(client):
    with client:
        return client.submit(sum, [1, 2]).result() == 3


def users_loader(info):
    return {"asked about": info["address"]}


def test_only_the_holder_of_the_credentials_gets_in():
    with LocalQueueCluster(1) as cluster:
        address = cluster.scheduler_address
        assert computes(Client(address))
        with pytest.raises(OSError):
            Client(address, security=Security.temporary(), timeout=1)
        with pytest.raises(OSError):
            Client(address.replace("tls", "tcp"), timeout=1)
        [secret] = cluster.folder.glob("*.pem")
        assert secret.stat().st_mode & 0o777 == 0o600
        key = secret.read_text().splitlines()[1]
        assert key not in cluster.job_script() + cluster.jobs["0"].log() + str(cluster.get_logs())
    assert not secret.exists()


def test_every_port_wants_the_clusters_certificate(tmp_path):
    def greets(address, certificate):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        if certificate:
            context.load_cert_chain(certificate)
        with suppress(ssl.SSLError, ConnectionError):
            with context.wrap_socket(socket.create_connection(get_address_host_port(address))) as s:
                return bool(s.recv(1))
        return False

    other = Security.temporary()
    (tmp_path / "other.pem").write_text(other.tls_client_key + other.tls_client_cert)
    with LocalQueueCluster(1) as cluster:
        cluster.wait_for_workers(1)
        [worker] = cluster.scheduler.workers.values()
        certificates = [cluster.folder / "cluster.pem", tmp_path / "other.pem", None]
        for address in (cluster.scheduler_address, worker.address, worker.nanny):
            assert [greets(address, c) for c in certificates] == [True, False, False]


@pytest.mark.parametrize("imports", ["jobqueue, distributed", "distributed, jobqueue"])
def test_another_process_of_the_owner_needs_only_the_address(imports):
    with LocalQueueCluster(1) as cluster:
        client = f"distributed.Client({cluster.scheduler_address!r})"
        code = f"import {imports}; print({client}.submit(abs, -3).result())"
        assert output(sys.executable, "-c", code) == "3\n"


def test_the_users_loader_is_asked_about_other_addresses(monkeypatch):
    monkeypatch.setitem(sys.modules, "their_module", sys.modules[__name__])
    monkeypatch.setattr(loader, "_users_own", [])
    dask.config.set({"distributed.client.security-loader": "their_module.users_loader"})
    with LocalQueueCluster() as cluster:
        assert loader.load({"address": "tls://other:1"}) == {"asked about": "tls://other:1"}
        Client(cluster.scheduler_address).close()


@pytest.mark.parametrize("where", ["memory", "files", "configuration"])
def test_the_users_own_security_is_used(where, tmp_path):
    theirs = security = Security.temporary()
    files = {"cert": tmp_path / "my cert", "key": tmp_path / "key"}
    files["cert"].write_text(theirs.tls_client_cert)
    files["key"].write_text(theirs.tls_client_key)
    roles = ("client", "scheduler", "worker")
    paths = {f"{role}.{kind}": str(path) for role in roles for kind, path in files.items()}
    paths["ca_file"] = str(files["cert"])
    if where == "files":
        security = Security(**{f"tls_{name.replace('.', '_')}": p for name, p in paths.items()})
    if where == "configuration":
        dask.config.set({f"distributed.comm.tls.{name}": path for name, path in paths.items()})
        security = None
    with LocalQueueCluster(1, security=security) as cluster:
        assert computes(Client(cluster.scheduler_address, security=theirs))
    assert files["key"].exists()
    assert not list(cluster.folder.glob("*.pem"))


@pytest.mark.parametrize(
    "options", [{"security": False}, {"protocol": "tcp://"}, {"protocol": "tcp"}]
)
def test_tls_can_be_turned_off(options):
    with LocalQueueCluster(1, **options) as cluster:
        assert cluster.scheduler_address.startswith("tcp://")
        assert computes(Client(cluster.scheduler_address))


@pytest.mark.parametrize(
    "options", [{"security": True, "protocol": "tcp"}, {"security": False, "protocol": "tls"}]
)
def test_security_and_protocol_must_agree(options):
    with pytest.raises(OptionError, match="protocol="):
        LocalQueueCluster(**options)
