"""System shared memory, through Triton's own clients."""

import asyncio
import os
import secrets
import threading
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import serialize_byte_tensor

from forebay.api.app import ServerConfig
from forebay.api.kserve.shared_tensors import SharedTensors
from forebay.config.options import Options
from forebay.config.server_options import RepositoryOptions
from forebay.memory.accounts import Account, Charge
from forebay.pipelines import regions
from forebay.runtime.errors import ForebayError, StartupError
from forebay.serving.client import CLIENT, Client
from tests.support.repository import failure, ints, tensors
from tests.support.server import PATIENCE, until

FLAGS = ["--allow-client-shm", "--memory", "1GiB"]
PROTOCOLS = pytest.mark.parametrize("protocol", ["http", "grpc"])
OTHER_CLIENT = {"authorization": "Bearer other"}


def fill(folder):
    both = """
    def answer(self, request):
        if (path := get(request, "MAP")) is not None:
            self.mapped = np.memmap(path[0].decode())
        return reply(Y=get(request), TEXT_OUT=get(request, "TEXT") if get(request, "TEXT") is not None else path)
    """
    folder.python("echo")
    folder.python(
        "both", both, inputs="X:INT32:-1 TEXT?:STRING:-1 MAP?:STRING:1", outputs="Y:INT32:-1 TEXT_OUT:STRING:-1"
    )


@pytest.fixture
def new_path():
    paths = []

    def new_path(content=None):
        paths.append(path := Path(regions.FOLDER, f"forebay-test-{secrets.token_hex(8)}"))
        if content is not None:
            path.write_bytes(content)
        return path

    yield new_path
    for path in paths:
        with suppress(FileNotFoundError):
            path.rmdir() if path.is_dir() and not path.is_symlink() else path.unlink()


@pytest.fixture
def triton(triton):
    yield triton
    triton.http.unregister_system_shared_memory()


def request(protocol, count, source, target=None):
    """X of so many elements, and Y, each at (region, size, offset)."""
    library = getattr(tritonclient, protocol)
    x, y = library.InferInput("X", [count], "INT32"), library.InferRequestedOutput("Y")
    x.set_shared_memory(*source)
    if target:
        y.set_shared_memory(*target)
    return {"inputs": [x], "outputs": [y]}


@PROTOCOLS
@pytest.mark.parametrize("count", [3, 300_000])
def test_tensors_go_through_their_part_of_a_region_and_no_other(triton, new_path, protocol, count):
    data = np.arange(count, dtype=np.int32).tobytes()
    size = len(data)
    path = new_path(b"<<<" + b"." + data + b"-" * (size + 2) + b">>>")
    client = getattr(triton, protocol)
    client.register_system_shared_memory("r", f"/{path.name}", 2 * size + 3, offset=3)
    result = client.infer("echo", **request(protocol, count, ("r", size, 1), ("r", size + 1, size + 2)))
    assert path.read_bytes() == b"<<<." + data + b"-" + data + b"->>>"
    output = result.get_output("Y")
    assert output == {"name": "Y", "datatype": "INT32", "shape": [count]} if protocol == "http" else output.shape


@PROTOCOLS
def test_shared_and_ordinary_tensors_mix(triton, new_path, protocol):
    text = np.array([b"\xff", b"", b"abc"], object)
    encoded = serialize_byte_tensor(text).item()
    path = new_path(encoded + bytes(len(encoded)))
    triton.grpc.register_system_shared_memory("r", path.name, 2 * len(encoded))
    library = getattr(tritonclient, protocol)
    shared = library.InferInput("TEXT", [3], "BYTES")
    shared.set_shared_memory("r", len(encoded))
    outputs = [library.InferRequestedOutput(name) for name in ("TEXT_OUT", "Y")]
    outputs[0].set_shared_memory("r", len(encoded), len(encoded))
    result = getattr(triton, protocol).infer("both", [shared, *tensors(library, {"X": ints(4, 5)})], outputs=outputs)
    assert (result.as_numpy("Y").tolist(), path.read_bytes()) == ([4, 5], encoded * 2)


def test_a_stream_takes_regions(triton, new_path):
    path = new_path(ints(7, 0).tobytes())
    triton.grpc.register_system_shared_memory("r", path.name, 8)
    with triton.stream() as take:
        triton.grpc.async_stream_infer("echo", **request("grpc", 1, ("r", 4), ("r", 3, 4)))
        assert "should be at least 4 bytes" in take().message()
        triton.grpc.async_stream_infer("echo", **request("grpc", 1, ("r", 4), ("r", 4, 4)))
        assert take().get_output("Y").shape == [1]
    assert path.read_bytes() == ints(7, 7).tobytes()


@PROTOCOLS
def test_a_region_is_its_clients_alone(triton, new_path, protocol):
    client, path = getattr(triton, protocol), new_path(bytes(8))
    client.register_system_shared_memory("r", path.name, 4, offset=4)
    assert "already" in failure(client.register_system_shared_memory, "r", path.name, 4)[1]
    assert "Unable to find" in failure(client.infer, "echo", **request(protocol, 1, ("r", 4)), headers=OTHER_CLIENT)[1]
    assert "another client" in failure(client.register_system_shared_memory, "s", path.name, 4, headers=OTHER_CLIENT)[1]
    assert triton.http.get_system_shared_memory_status(headers=OTHER_CLIENT) == []
    client.unregister_system_shared_memory(headers=OTHER_CLIENT)
    client.register_system_shared_memory("s", path.name, 4)
    client.unregister_system_shared_memory("s")
    assert triton.http.get_system_shared_memory_status() == [
        {"name": "r", "key": path.name, "offset": 4, "byte_size": 4}
    ]
    assert triton.grpc.get_system_shared_memory_status("r").regions["r"].offset == 4
    client.unregister_system_shared_memory()
    assert "Unable to find" in failure(client.get_system_shared_memory_status, "r")[1]


def test_only_plain_shared_memory_can_be_registered(triton, new_path, tmp_path):
    (outside := tmp_path / "file").write_bytes(bytes(8))
    (symlink := new_path()).symlink_to(outside)
    (hard_link := new_path()).hardlink_to(new_path(bytes(8)))
    os.mkfifo(pipe := new_path())
    (folder := new_path()).mkdir()
    names = [each.name for each in (symlink, hard_link, pipe, folder, new_path())]
    for key in [*names, str(outside), f"/../..{outside}", "..", "", "a\0", "é" * 200]:
        status, message = failure(triton.http.register_system_shared_memory, "r", key, 0)
        assert status == "400" and "shared memory" in message, key
    path = new_path(bytes(8))
    for size, offset in (9, 0), (1, 8), (-1, 4), (4, -1), (2**64 - 1, 2):
        assert failure(triton.http.register_system_shared_memory, "r", path.name, size, offset)[0] == "400"
    assert triton.http.get_system_shared_memory_status() == []


def test_memory_that_a_model_has_mapped_cannot_be_registered(triton, new_path):
    path = new_path(bytes(8))
    triton.infer("both", {"X": ints(1), "MAP": np.array([str(path)], object)})
    assert failure(triton.grpc.register_system_shared_memory, "r", path.name, 8)[0] == "PERMISSION_DENIED"


def test_a_tensor_must_lie_inside_its_region(triton, new_path):
    path = new_path(b"<<<<" + bytes(8) + b">>>>")
    triton.http.register_system_shared_memory("r", path.name, 8, offset=4)
    for size, offset in (4, 5), (4, -4), (-4, 8), (12, 0), (4, 2**63 - 1), (4.0, 0), (4, "0"), (True, 1):
        for source, target in (("r", size, offset), None), (("r", 4), ("r", size, offset)):
            assert failure(triton.http.infer, "echo", **request("http", 1, source, target))[0] == "400"
    assert "takes 4" in failure(triton.grpc.infer, "echo", **request("grpc", 1, ("r", 8)))[1]
    assert path.read_bytes() == b"<<<<" + bytes(8) + b">>>>"


def test_an_input_is_charged_before_it_is_copied(triton, new_path):
    os.truncate(path := new_path(b""), 2**32)
    triton.http.register_system_shared_memory("r", path.name, 2**32)
    assert "raise --memory" in failure(triton.http.infer, "echo", **request("http", 2**30, ("r", 2**32)))[1]


def test_a_copy_stays_charged_until_it_ends_though_its_client_leaves():
    account, shared, may_end = Account(1 << 30), SharedTensors(), threading.Event()
    shared.inputs["X"] = ("INT8", (1 << 20,), SimpleNamespace(size=1 << 20, read=lambda: may_end.wait(PATIENCE)))

    async def main():
        with Charge(account) as charge, pytest.raises(TimeoutError):
            async with asyncio.timeout(0):
                await shared.read_inputs(charge)
        assert account.used == 1 << 20
        may_end.set()
        await asyncio.to_thread(until, lambda: not account.used)

    asyncio.run(main())


def test_a_client_may_change_its_memory_while_requests_wait(triton, new_path):
    path = new_path(ints(7, 0).tobytes())
    triton.http.register_system_shared_memory("r", path.name, 8)
    with triton.folder.shut("echo"):
        running = triton.queue("echo", ints(1))
        plain = triton.http.async_infer("echo", **request("http", 1, ("r", 4)))
        shared = triton.http.async_infer("echo", **request("http", 1, ("r", 4), ("r", 4, 4)))
        until(lambda: sum(map(triton.load("echo").get, ("queued", "in_flight"))) == 3)
        path.write_bytes(b"")
        assert "shorter" in failure(triton.grpc.infer, "echo", **request("grpc", 1, ("r", 4)))[1]
        triton.grpc.unregister_system_shared_memory()
    running.result(PATIENCE)
    assert plain.get_result().as_numpy("Y").tolist() == [7]
    assert "shorter" in failure(shared.get_result)[1]
    assert path.read_bytes() == b""


def test_regions_are_bounded_and_those_of_deleted_memory_make_room(new_path, monkeypatch):
    monkeypatch.setattr(regions, "MAX_REGIONS", 16)
    monkeypatch.setattr(regions, "_server_uses", lambda *_: False)
    registry = regions.RegionRegistry(enabled=True)

    async def register_all(client, path):
        CLIENT.set(Client(client, b""))
        with pytest.raises(ForebayError, match="no room"):
            for index in range(17):
                await registry.register(str(index), path.name, 0, 1)
        return len(registry.status(""))

    async def main():
        first = new_path(b"a")
        assert await register_all(1, first) == 14
        assert await register_all(2, new_path(b"a")) == 1
        first.unlink()
        assert await register_all(3, new_path(b"a")) == 13

    asyncio.run(main())


def test_replicas_refuse_it(tmp_path):
    config = ServerConfig((), Options(), RepositoryOptions(model_repository=[str(tmp_path)], allow_client_shm=True))
    with pytest.raises(StartupError, match="--allow-client-shm"):
        config.check_replicable()
