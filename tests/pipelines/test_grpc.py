"""Our own gRPC server: compression and sizes through tritonclient, and HTTP/2 itself through the h2 library."""

import asyncio
import gzip
import random
import socket
import struct
from collections import defaultdict
from contextlib import ExitStack, contextmanager, suppress
from http.client import HTTPResponse
from urllib.parse import unquote

import grpc
import hpack
import numpy as np
import pytest
from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.errors import ErrorCodes
from h2.settings import SettingCodes
from tritonclient.grpc import service_pb2 as pb

from forebay.api.transport.grpc.buffers import BYTES_PER_CONNECTION, ReceiveBuffers
from forebay.api.transport.grpc.connection import FRAMES_PER_TURN, Connection, ConnectionConfig
from forebay.api.transport.grpc.headers import HeaderDecoder, encode_status
from tests.support.repository import ints
from tests.support.server import PATIENCE, until

FLAGS = ["--memory", "1GiB"]
SERVICE = "/inference.GRPCInferenceService/"
PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"


def fill(folder):
    folder.python("echo")


def infer_request(values, id=""):
    inputs = [{"name": "X", "datatype": "INT32", "shape": [len(values)]}]
    message = pb.ModelInferRequest(model_name="echo", id=id, inputs=inputs, raw_input_contents=[values.tobytes()])
    return message.SerializeToString()


def prefixed(message, compressed=False):
    return struct.pack(">?I", compressed, len(message)) + message


def headers(method="ModelInfer", **more):
    usual = {":method": "POST", ":scheme": "http", ":authority": "test", ":path": SERVICE + method}
    usual |= {"content-type": "application/grpc", "te": "trailers"}
    return list((usual | {name.replace("_", "-"): value for name, value in more.items()}).items())


def raw_frame(kind, flags, stream, payload=b""):
    return struct.pack(">IBI", len(payload) << 8 | kind, flags, stream) + payload


class Client:
    """h2 raises if the server breaks a rule of HTTP/2, such as by passing a window."""

    def __init__(self, link, settings):
        self.link = link
        self.h2 = H2Connection(H2Configuration(header_encoding="ascii"))
        self.h2.initiate_connection()
        self.h2.update_settings(settings)
        self.reads = True
        self.events = []
        self.fields = defaultdict(dict)
        self.data = defaultdict(bytes)
        self.unsent = {}
        self.padding = None
        self.transmit = link.sendall
        self.sync()

    def start(self, body, method="ModelInfer", end=True, **metadata):
        id = self.h2.get_next_available_stream_id()
        self.h2.send_headers(id, headers(method, **metadata), priority_weight=7 if self.padding else None)
        self.unsent[id] = body, end
        return id

    def seen(self, kind):
        return [event for event in self.events if isinstance(event, kind)]

    def run(self, done):
        while not done():
            self._send_bodies()
            self.transmit(self.h2.data_to_send())
            data = self.link.recv(1 << 16)
            assert data, "The server closed the connection."
            for event in self.h2.receive_data(data):
                self._note(event)

    def sync(self):
        """Return once the server has read what we could send. Two round trips give its tasks a turn too."""
        for _ in range(2):
            self._send_bodies()
            pings = len(self.seen(events.PingAckReceived))
            self.h2.ping(b"12345678")
            self.run(lambda pings=pings: len(self.seen(events.PingAckReceived)) > pings)

    def status(self, id):
        self.run(lambda: "grpc-status" in self.fields[id])
        [code] = [code for code in grpc.StatusCode if code.value[0] == int(self.fields[id]["grpc-status"])]
        return code.name, unquote(self.fields[id].get("grpc-message", ""))

    def output(self, id):
        assert self.status(id) == ("OK", "")
        assert self.data[id] == prefixed(self.data[id][5:])
        return pb.ModelInferResponse.FromString(self.data[id][5:]).raw_output_contents[0]

    def _send_bodies(self):
        for id, (body, end) in list(self.unsent.items()):
            while body and (room := min(self.h2.local_flow_control_window(id), 16_384)) > 0:
                padding = self.padding if room > 256 else None
                size = room if padding is None else room - padding - 1
                self.h2.send_data(id, body[:size], pad_length=padding)
                body = body[size:]
            self.unsent[id] = body, end
            if not body:
                del self.unsent[id]
                if end:
                    self.h2.end_stream(id)

    def _note(self, event):
        self.events.append(event)
        if isinstance(event, events.ResponseReceived | events.TrailersReceived):
            self.fields[event.stream_id] |= dict(event.headers)
        elif isinstance(event, events.StreamReset):
            self.unsent.pop(event.stream_id, None)
        elif isinstance(event, events.DataReceived):
            self.data[event.stream_id] += event.data
            if self.reads:
                self.h2.acknowledge_received_data(event.flow_controlled_length, event.stream_id)


def open_socket(triton):
    host, _, port = triton.server.grpc_address.rpartition(":")
    link = socket.create_connection((host, int(port)), PATIENCE)
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return link


@contextmanager
def connect(triton, **settings):
    with open_socket(triton) as link:
        yield Client(link, {SettingCodes[name]: value for name, value in settings.items()})


@pytest.mark.parametrize("algorithm", ["gzip", "deflate"])
def test_compressed_requests(triton, algorithm):
    for count in (10_000, 400_000):
        values = np.random.default_rng(0).integers(9, size=count, dtype=np.int32)
        assert np.array_equal(triton.infer("echo", values, compression_algorithm=algorithm), values)
    with grpc.insecure_channel(triton.server.grpc_address, compression=grpc.Compression[algorithm.title()]) as channel:
        request = pb.ModelReadyRequest(name="a" * 5000).SerializeToString()
        assert not pb.ModelReadyResponse.FromString(channel.unary_unary(SERVICE + "ModelReady")(request)).ready


def test_the_default_takes_a_large_request_and_a_refusal_names_the_flag(triton):
    values = np.arange(4_000_000, dtype=np.int32)
    assert np.array_equal(triton.infer("echo", values), values)
    with connect(triton) as client:
        status, details = client.status(client.start(struct.pack(">?I", False, 1 << 30) + bytes(40_000), end=False))
    assert status == "RESOURCE_EXHAUSTED" and "raise --max-request-size" in details
    with triton.server.open_socket() as link:
        link.sendall(b"POST /v2/models/echo/infer HTTP/1.1\r\nContent-Length: %d\r\n\r\n" % (1 << 30))
        with HTTPResponse(link) as response:
            response.begin()
            assert response.status == 413 and b"raise --max-request-size" in response.read()


def test_compressed_messages_that_are_wrong(triton):
    good = gzip.compress(infer_request(ints(1)))
    with connect(triton) as client:

        def status(data, method="ModelInfer", encoding="gzip"):
            return client.status(client.start(prefixed(data, True), method, grpc_encoding=encoding))

        assert status(good) == ("OK", "")
        for data in (good[:-6], good + b"more", b"plain"):
            code, details = status(data)
            assert code == "INVALID_ARGUMENT" and "not valid gzip" in details
        assert status(good, encoding="snappy")[0] == "UNIMPLEMENTED"
        assert status(gzip.compress(bytes(8 << 20)), "ModelReady")[0] == "RESOURCE_EXHAUSTED"


def test_a_call_is_charged_for_what_it_has_sent_and_not_for_what_it_announces(triton):
    with connect(triton) as client:
        for _ in range(100):
            client.start(b"", "ModelStreamInfer", end=False)
        client.sync()
        until(lambda: triton.memory("inputs") == 100 * (64 << 10))
        id = client.start(struct.pack(">?I", False, 60 << 20) + bytes(1 << 20), end=False)
        client.run(lambda: client.h2.local_flow_control_window(id) > len(client.unsent.get(id, [b""])[0]))
        assert 1 << 20 < triton.memory("inputs") - 100 * (64 << 10) < 3 << 20
        assert client.output(client.start(prefixed(infer_request(ints(5))))) == ints(5).tobytes()


@pytest.mark.parametrize("seed", range(6))
def test_any_split_of_the_bytes_with_any_windows_gives_the_same_answers(triton, seed):
    chance = random.Random(seed)
    window = chance.choice([700, 20_000, 1 << 20])
    with connect(triton, INITIAL_WINDOW_SIZE=window, HEADER_TABLE_SIZE=chance.choice([0, 4096])) as client:

        def transmit(data):
            while data:
                size = chance.choice([1, 2, 5, 9, 60, 30_000])
                client.link.sendall(data[:size])
                data = data[size:]

        client.transmit = transmit
        client.padding = chance.choice([None, 0, 200])
        sent = {}
        for _ in range(12):
            values = np.arange(chance.choice([1, 50, 8180, 8192, 80_000 if window > 700 else 9000]), dtype=np.int32)
            compressed = chance.random() < 0.3
            request = gzip.compress(infer_request(values), 1) if compressed else infer_request(values)
            metadata = {"grpc_encoding": "gzip", "x_request_id": chance.choice("abc"), "pad": chance.choice("xy") * 900}
            sent[client.start(prefixed(request, compressed), **metadata)] = values, metadata["x_request_id"]
        for id, (values, request_id) in sent.items():
            assert client.output(id) == values.tobytes() and client.fields[id]["x-request-id"] == request_id


def test_an_answer_waits_for_its_window_and_holds_up_no_other(triton):
    values = np.arange(1000, dtype=np.int32)
    with connect(triton, INITIAL_WINDOW_SIZE=100) as client:
        client.reads = False
        blocked = client.start(prefixed(infer_request(values)))
        client.run(lambda: len(client.data[blocked]) == 100)
        assert client.output(client.start(prefixed(infer_request(ints(5))))) == ints(5).tobytes()
        assert len(client.data[blocked]) == 100 and triton.memory("tensors") > 4000
        client.h2.update_settings({SettingCodes.INITIAL_WINDOW_SIZE: 5000})
        assert client.output(blocked) == values.tobytes()


def test_a_reset_a_deadline_and_a_lost_connection_each_cancel_a_request(triton):
    def queued():
        return triton.load("echo")["queued"]

    request = prefixed(infer_request(ints(1)))
    with triton.folder.shut("echo"):
        running = [triton.queue("echo", ints(1)) for _ in range(3)]
        before = queued()
        with connect(triton) as client:
            first = client.start(request)
            client.start(request)
            client.sync()
            until(lambda: queued() == before + 2)
            assert client.status(client.start(request, grpc_timeout="20m"))[0] == "DEADLINE_EXCEEDED"
            client.h2.reset_stream(first, ErrorCodes.CANCEL)
            client.sync()
            until(lambda: queued() == before + 1)
        until(lambda: queued() == before)
    assert all(future.result() for future in running)


def test_wrong_calls_leave_the_connection_working(triton):
    request = prefixed(infer_request(ints(1)))
    with connect(triton) as client:
        assert client.status(client.start(request, "Other"))[0] == "UNIMPLEMENTED"
        assert "middle of a message" in client.status(client.start(request[:-1]))[1]
        assert client.status(client.start(request, big="~" * 15_000))[0] == "RESOURCE_EXHAUSTED"  # With CONTINUATION.
        client.status(plain := client.start(request, content_type="text/plain"))
        assert client.fields[plain][":status"] == "415"
        for _ in range(500):
            client.h2.reset_stream(id := client.start(b""))
            del client.unsent[id]
        assert client.output(client.start(request)) == ints(1).tobytes()


OPEN = raw_frame(1, 4, 1, hpack.Encoder().encode(headers()))
BROKEN = {
    "a frame that is too large": (raw_frame(0, 0, 1, bytes(16_385))[:9], "FRAME_SIZE_ERROR"),
    "a short ping": (raw_frame(6, 0, 0, b"1"), "FRAME_SIZE_ERROR"),
    "uneven settings": (raw_frame(4, 0, 0, b"1"), "FRAME_SIZE_ERROR"),
    "data before headers": (raw_frame(0, 0, 1, b"a"), "PROTOCOL_ERROR"),
    "an even stream": (raw_frame(1, 4, 2), "PROTOCOL_ERROR"),
    "too much padding": (OPEN + raw_frame(0, 8, 1, b"\x05a"), "PROTOCOL_ERROR"),
    "data after the end": (OPEN + raw_frame(0, 1, 1) * 2, "STREAM_CLOSED"),
    "bad HPACK": (raw_frame(1, 4, 1, b"\xff\x7f"), "COMPRESSION_ERROR"),
    "interrupted headers": (raw_frame(1, 0, 1) + raw_frame(6, 0, 0, bytes(8)), "PROTOCOL_ERROR"),
    "a stray continuation": (raw_frame(9, 4, 1), "PROTOCOL_ERROR"),
    "endless headers": (raw_frame(1, 0, 1, b"a") + raw_frame(9, 0, 1, bytes(16_384)) * 2, "ENHANCE_YOUR_CALM"),
    "headers that decode to too much": (raw_frame(1, 4, 1, b"\x90" * 1000), "ENHANCE_YOUR_CALM"),
    "a window that overflows": (raw_frame(8, 0, 0, b"\x7f\xff\xff\xff"), "FLOW_CONTROL_ERROR"),
    "data past the window": (
        OPEN + raw_frame(0, 0, 1, b"\x00\x00\x00\x7f\xfb" + bytes(16_379)) + raw_frame(0, 0, 1, bytes(10_000)) * 2,
        "FLOW_CONTROL_ERROR",
    ),
}


@pytest.mark.parametrize("fault", BROKEN)
def test_a_client_that_breaks_http2_is_told_why(triton, fault):
    data, code = BROKEN[fault]
    with connect(triton) as client:
        client.link.sendall(data)
        client.run(lambda: client.seen(events.ConnectionTerminated))
        assert client.seen(events.ConnectionTerminated)[0].error_code == ErrorCodes[code]


def test_random_frames_raise_nothing(triton):
    """The fixture checks the server's log for tracebacks, and its accounts for leaks."""
    chance = random.Random(0)
    for _ in range(150):
        with open_socket(triton) as link, suppress(ConnectionError):
            noise = [
                raw_frame(
                    chance.randrange(11), chance.choice([0, 1, 4, 5, 8, 45]), chance.choice([0, 1, 1, 3]), payload
                )
                for payload in (chance.randbytes(chance.choice([0, 4, 5, 6, 8, 30])) for _ in range(4))
            ]
            link.sendall(PREFACE + OPEN + b"".join(noise))
            link.shutdown(socket.SHUT_WR)
            while link.recv(1 << 16):
                pass
    assert triton.infer("echo", ints(1)).tolist() == [1] and "Traceback" not in triton.server.log


def test_receive_buffers_share_a_fixed_amount_however_many_connections_there_are():
    def sizes():
        return [sock.getsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF) for sock in sockets]

    with ExitStack() as stack:
        buffers = ReceiveBuffers(stack.enter_context(socket.socket()), 50)
        sockets = []
        for _ in range(50):
            sockets.append(stack.enter_context(socket.socket()))
            buffers.add(sockets[-1])
            assert sum(sizes()) <= 50 * BYTES_PER_CONNECTION and min(sizes()) >= BYTES_PER_CONNECTION
        while sockets[1:]:
            buffers.discard(sockets.pop())
        sockets.append(stack.enter_context(socket.socket()))
        buffers.add(sockets[-1])
        assert min(sizes()) > 6 * BYTES_PER_CONNECTION


class Transport:
    """A client that never reads: everything written stays in the buffer."""

    def __init__(self, connection):
        self.connection = connection
        self.written = b""
        self.reading = True
        self.closed = False

    def set_write_buffer_limits(self, high):
        self.high = high

    def get_extra_info(self, name):
        return ("127.0.0.1", 1) if name == "peername" else self

    def setsockopt(self, *option):
        pass

    def is_closing(self):
        return self.closed

    def close(self):
        self.closed = True

    abort = close

    def pause_reading(self):
        self.reading = False

    def resume_reading(self):
        self.reading = True

    def write(self, data):
        if len(self.written) <= self.high < len(self.written + data):
            self.connection.pause_writing()
        self.written += data

    def feed(self, data):
        while data:
            buffer = self.connection.get_buffer(-1)[: len(data)]
            buffer[:] = data[: len(buffer)]
            self.connection.buffer_updated(len(buffer))
            data = data[len(buffer) :]


def greeted(streams):
    limits = {"client_timeout": 99, "max_connections": 1, "max_streams": 50}
    buffers = ReceiveBuffers(Transport(None), 1)
    connection = Connection(ConnectionConfig(start_call=streams.append, tls=None, receive_buffers=buffers, **limits))
    connection.connection_made(transport := Transport(connection))
    transport.feed(PREFACE + raw_frame(4, 0, 0))
    return connection, transport


async def turns(count):
    for _ in range(count):
        await asyncio.sleep(0)


def test_a_flood_of_frames_takes_turns_and_is_not_read_while_its_answers_are_stuck():
    async def run():
        connection, transport = greeted(streams := [])
        transport.feed(b"".join(raw_frame(1, 4, id) for id in range(1, 200, 2)))
        assert len(streams) == FRAMES_PER_TURN and not transport.reading
        await turns(10)
        assert len(streams) == 50 and raw_frame(3, 0, 101, ErrorCodes.REFUSED_STREAM.to_bytes(4)) in transport.written
        transport.feed(raw_frame(6, 0, 0, b"12345678") * 1900)
        await turns(200)
        answered = transport.written.count(b"12345678")
        assert answered < 1200 and not transport.reading
        transport.written = b""
        connection.resume_writing()
        await turns(200)
        assert answered + transport.written.count(b"12345678") == 1900

    asyncio.run(run())


def test_going_away_lets_open_calls_finish_and_refuses_new_ones():
    async def run():
        connection, transport = greeted(streams := [])
        transport.feed(OPEN)
        connection.go_away("")
        transport.feed(raw_frame(1, 4, 3))
        await turns(2)
        refusal = raw_frame(3, 0, 3, ErrorCodes.REFUSED_STREAM.to_bytes(4))
        assert transport.written.endswith(raw_frame(7, 0, 0, struct.pack(">II", 1, 0)) + refusal)
        [stream] = streams
        await stream.send(b"", b"the answer")
        assert not transport.closed
        stream.finish(b"")
        async with asyncio.timeout(PATIENCE):
            while not transport.closed:
                await asyncio.sleep(0.02)
        assert b"the answer" in transport.written

    asyncio.run(run())


def test_remembered_header_blocks_mean_what_hpack_says():
    chance = random.Random(0)
    encoder, decoder = hpack.Encoder(), HeaderDecoder()
    hits = 0
    for _ in range(1500):
        if chance.random() < 0.01:
            encoder.header_table_size = chance.choice([0, 300, 4096])
        fields = headers(authorization=chance.choice("ab") if chance.random() < 0.9 else str(chance.random()) * 20)
        block = encoder.encode(fields, huffman=False)
        hits += block in decoder.remembered
        assert (decoder.remembered.get(block) or decoder.decode(block)).metadata == dict(fields)
    assert hits > 300


@pytest.mark.parametrize("details", [" 100% é\r\nx: y ", "🌊" * 9000])
def test_a_status_message_stays_text_and_fits_in_trailers(details):
    block = encode_status(grpc.StatusCode.INTERNAL, details)
    escaped = dict(hpack.Decoder().decode(block))["grpc-message"]
    assert len(block) < 7500 and escaped.isascii() and escaped.isprintable() and escaped == escaped.strip()
    assert unquote(escaped)[:400] == details[:400]
