"""Servers that the tests start themselves, on loopback."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import closing, contextmanager, suppress

import numpy as np
import pyarrow as pa
import pytest
import torch
from pyarrow import flight
from relay import Relay

import shoal
from shoal.recipes.ctr.recipe import CTRRecipe
from shoal.sparse import SGD, Servers, Table
from shoal.sparse.service.connection import Connection
from shoal.sparse.service.server import Server
from shoal.sparse.storage import Shard, Update
from tests.runs import command, refusal, words
from tests.sparse.test_table import contents, counter, see


@contextmanager
def serving(*options):
    arguments = [sys.executable, "-m", "shoal", "serve", *words("--port 0", *options)]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process, process.stdout.readline().split()[-1]
        finally:
            process.kill()


def test_rows_are_spread_over_the_servers_and_reported(servers, addresses, capsys):
    three = servers(3)
    before = three.stats()
    Table(4, name="t", servers=three).pull(torch.arange(3001).repeat(5))
    command("serve --status", ",".join(addresses))
    after = json.loads(capsys.readouterr().out)
    rows, ids = ([a[k] - b[k] for a, b in zip(after, before, strict=True)] for k in ("rows", "ids"))
    assert sum(rows) == 3001
    assert rows == ids == pytest.approx([1000] * 3, abs=100)
    assert all(s["bytes"] > 32_000 and s["requests_per_second"] > 0 for s in after)
    three.drop_tables()
    assert [s["rows"] for s in three.stats()] == [s["rows"] for s in before]


def test_push_whose_reply_is_lost_is_retried_and_applied_once(servers, monkeypatch):
    table, attempt, calls = counter(servers=servers(1)), Connection._attempt, []

    def lossy(*arguments):
        calls.append(attempt(*arguments))
        if len(calls) < 3:
            raise flight.FlightUnavailableError("Socket closed")
        return calls[-1]

    with monkeypatch.context() as patch:
        patch.setattr(Connection, "_attempt", lossy)
        see(table, 1)
    assert (len(calls), contents(table)) == (3, {1: [1]})


def test_clients_that_disagree_about_a_table_are_refused(addresses):
    def table(dim, order):
        return Table(dim, name="t", servers=Servers(addresses[::order], namespace="disagree"))

    table(4, 1)
    with pytest.raises(shoal.ShoalError, match="has dim 4, not 5"):
        table(5, 1)
    with pytest.raises(shoal.ShoalError, match="in the same order"):
        table(4, -1)


def test_malformed_requests_get_errors_and_change_nothing(servers, addresses):
    see(table := counter(servers=servers(1)), 1)
    ids, one = np.array([1]), np.ones(1, np.int32)
    good = {"id": ids, "values": np.ones((1, 1), np.float32), "count": one}
    push = {
        "op": "push",
        "table": table._store._opened[0]["table"],
        "client": "c",
        "number": 0,
        "lr": 1,
        "steps": 1,
    }
    opening = {"op": "open", "namespace": "", "shard": 0, "shards": 1}
    requests = [
        ({"op": "launch"}, None),
        ({**push, "protocol": 99}, good),
        ({**push, "table": "other"}, good),
        ({**push, "lr": "nan"}, good),
        ({**push, "steps": -1}, good),
        ({**push, "number": None}, good),
        (push, None),
        (push, {**good, "values": np.ones((1, 9), np.float32)}),
        (push, {**good, "id": ids.astype(np.float64)}),
        (push, {**good, "count": -one}),
        ({**opening, "spec": {**table._spec.to_json(), "dim": 2**40}}, None),
        ({**opening, "spec": 3}, None),
    ]
    connection = Connection(addresses[0], None, None, 30, False)
    for header, columns in requests:
        with pytest.raises(shoal.ShoalError, match="refused a request"):
            connection.call(header, columns)
    for command_bytes, column in ((b"\x80\x04K\x01.", [1]), (b"[]", [1]), (b"{}", ["a", None])):
        with pytest.raises(flight.FlightServerError):
            connection._send(command_bytes, pa.record_batch({"id": column}), 30)
    assert contents(table) == {1: [1]}


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    if not shutil.which("openssl"):
        pytest.skip("openssl is not installed")
    folder = tmp_path_factory.mktemp("tls")
    request = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out cert.pem -subj /CN=t"
    subprocess.run(
        [*request.split(), "-addext", "subjectAltName=IP:127.0.0.1"],
        cwd=folder,
        check=True,
        capture_output=True,
        timeout=60,
    )
    return folder / "cert.pem", folder / "key.pem"


@pytest.fixture
def guarded(certificate):
    with Server("127.0.0.1", 0, "secret", certificate, max_bytes=1 << 16) as server:
        yield server


def test_token_and_tls_are_required_once_set(guarded, certificate):
    for token in (None, "guess"):
        with pytest.raises(shoal.ShoalError, match="wants another token"):
            Servers(guarded.address, token=token, tls_ca=certificate[0]).stats()
    with pytest.raises(shoal.ShoalError, match="TLS with the server"):
        Servers(guarded.address, token="secret").stats()
    assert Servers(guarded.address, token="secret", tls_ca=certificate[0]).stats()[0]["rows"] == 0


def test_oversized_request_is_refused_and_the_client_splits_its_own(guarded, certificate):
    servers = Servers(guarded.address, token="secret", tls_ca=certificate[0])
    table = counter(servers=servers)
    with pytest.raises(shoal.ShoalError, match="is over 65,536 bytes"):
        table._store._call(0, "read", {"id": np.arange(10_000)}, absent="create")
    see(table, *range(20_000))
    assert table.pull(torch.arange(20_000)).unique().tolist() == [1]


def test_address_beyond_loopback_needs_a_token(monkeypatch):
    monkeypatch.delenv("SHOAL_TOKEN", raising=False)
    assert "so it needs a token" in refusal("serve --host 0.0.0.0 --port 0")


@pytest.fixture
def opened(monkeypatch):
    """The locations that clients are made for. None is made, so nothing can be sent."""
    locations = []
    monkeypatch.setattr(flight, "FlightClient", lambda location, **_: locations.append(location))
    monkeypatch.setenv("SHOAL_TOKEN", "secret")
    return locations


@pytest.mark.parametrize("address", ["192.0.2.1:8815", "[2001:db8::1]:8815"])
def test_token_leaves_the_machine_only_with_tls_or_when_told_to(opened, address):
    with pytest.raises(shoal.ShoalError, match="in the clear"):
        Servers(address)
    assert "--insecure" in refusal("serve --status", address)
    assert not opened
    Servers(["127.0.0.1:8815", "localhost:8815", f"tls://{address}"])
    Servers(address, insecure=True)
    assert len(opened) == 4


@pytest.mark.parametrize("command", ["serve", "score run"])
def test_listening_beyond_loopback_needs_tls_or_insecure(opened, command):
    assert "--tls-cert and --tls-key, or --insecure" in refusal(command, "--host 0.0.0.0 --port 0")


def test_config_file_never_decides_where_the_token_goes(opened, tmp_path):
    (config := tmp_path / "config.toml").write_text('servers = "127.0.0.1:8815"\ninsecure = true')
    (data := tmp_path / "log.csv").write_text("label,user\n" + "0,a\n1,b\n" * 20)
    options = words("train ctr --config", config, "--data", data, "--out", tmp_path / "run")
    assert f"{config} names the servers '127.0.0.1:8815'" in refusal(options)
    assert "in the clear" in refusal(options, "--servers 192.0.2.1:8815")
    assert not opened


def test_port_in_use_is_named(addresses):
    with pytest.raises(shoal.ShoalError, match=f"cannot listen on {addresses[0]}"):
        Server("127.0.0.1", int(addresses[0].split(":")[1]), None, None, 1)


@pytest.mark.integration
def test_stalled_and_stopped_servers_are_named_within_the_timeout():
    with serving("--report-every 0.1") as (process, address):
        assert address.startswith("127.0.0.1:")
        assert "0 rows in 0 table(s)" in process.stdout.readline()
        table = counter(servers=Servers(address, timeout=2))
        os.kill(process.pid, signal.SIGSTOP)
        os.waitpid(process.pid, os.WUNTRACED)  # Until all of its threads have stopped.
        with pytest.raises(shoal.PeerError, match=f"{address} has not answered for 2 seconds"):
            table.pull(torch.arange(3))
        os.kill(process.pid, signal.SIGCONT)
        see(table, 1)
        process.terminate()
        assert process.wait(30) == 0
        with pytest.raises(shoal.PeerError, match=f"{address} is not running"):
            see(table, 1)


@pytest.mark.parametrize("fault", ["silence", "cut"])
def test_lost_connection_is_opened_again_within_the_timeout(addresses, fault):
    with closing(Relay(int(addresses[0].split(":")[1]))) as relay:
        table = counter(servers=Servers(relay.address, timeout=8, namespace=fault))
        see(table, 1)
        getattr(relay, fault)()
        see(table, 1)
        assert contents(table) == {1: [2]}


def test_requests_that_arrive_again_late_lose_no_row(servers, monkeypatch):
    attempt, sent = Connection._attempt, []

    def echoing(connection, header, *rest):
        reply = attempt(connection, header, *rest)
        for earlier in sent:
            with suppress(flight.FlightServerError):
                attempt(connection, earlier, {}, 30)
        if header["op"] in ("drop", "open", "snapshot", "page"):
            sent.append(header)
        return reply

    monkeypatch.setattr(Connection, "_attempt", echoing)
    (one := servers(1)).drop_tables()
    (table := Table(2048, name="t", servers=one)).pull(torch.arange(3000))
    assert sorted(torch.cat([ids for ids, _ in table.items()]).tolist()) == list(range(3000))
    one.drop_tables()


def test_save_fails_and_training_goes_on_if_the_spool_cannot_be_written(tmp_path, monkeypatch):
    shard = Shard(Table(2048, init="constant(0)", optimizer=SGD(lr=1.0))._spec)
    shard.read(ids := np.arange(3000), "create")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    pages = shard.snapshot().pages
    shard.push(Update(ids, np.ones((3000, 2048), "f4"), np.ones(3000, "i4")), 1.0, 1)
    assert (shard.read(ids, "zeros") == -1).all()
    with pytest.raises(shoal.ShoalError, match=r"absent, or set TMPDIR"):
        list(pages)


def test_each_fault_of_tls_is_named_as_one(guarded, certificate, addresses, tmp_path):
    (junk := tmp_path / "junk.pem").write_text("not a certificate")
    faults = {
        f"tls://localhost:{guarded.port}": certificate[0],
        f"127.0.0.1:{guarded.port}": None,
        f"tls://{addresses[0]}": certificate[0],
        guarded.address: junk,
    }
    for address, trusted in faults.items():
        with pytest.raises(shoal.ShoalError, match="TLS") as caught:
            Servers(address, token="secret", tls_ca=trusted, timeout=20).stats()
        assert not isinstance(caught.value, shoal.PeerError)


@pytest.mark.parametrize("ending", ["same place", "moved", "finished", "copied"])
def test_run_that_goes_on_elsewhere_frees_its_old_table(addresses, tmp_path, monkeypatch, ending):
    (data := tmp_path / "a.csv").write_text("label,a\n" + "0,x\n1,y\n" * 20)
    options = f"train ctr --batch 4 --steps 4 --device cpu --servers {addresses[0]} --data", data
    with monkeypatch.context() as crash:
        crash.setattr(CTRRecipe, "release_servers", lambda self: None)
        command(*options, f"--stop-at {4 if ending == 'finished' else 2} --out", tmp_path / "run")
    out = tmp_path / ("other" if ending in ("moved", "copied") else "run")
    (shutil.copytree if ending == "copied" else os.rename)(tmp_path / "run", out)
    monkeypatch.setattr(socket, "gethostname", lambda: "another")
    command(*options, "--out", out)
    tables = Servers(addresses[0]).stats()[0]["tables"]
    assert sum(str(tmp_path) in table["namespace"] for table in tables) == (ending == "copied")
