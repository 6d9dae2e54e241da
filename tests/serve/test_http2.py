"""The gRPC port's HTTP/2, against grpcio, curl, h2load and the h2 library, and frame by frame."""

import contextlib
import gzip
import os
import shutil
import socket
import struct
import subprocess
from urllib.parse import unquote

import grpc
import h2.config
import h2.connection
import h2.events
import h2.settings
import hpack
import numpy as np
import pytest
from hyperframe import frame as f
from hypothesis import given, settings
from hypothesis import strategies as st

from outsize.errors import ArgumentError
from outsize.serve.codes import invalid
from outsize.serve.http2 import lifetime
from outsize.serve.http2.frames import HeaderReader
from outsize.serve.http2.lifetime import Lifetime, Step
from outsize.serve.rpc import wire
from outsize.serve.schema import message_class
from outsize.serve.settings import Channel

WAIT = 60
INFER = "/inference.GRPCInferenceService/ModelInfer"
PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
HEADERS = {":method": "POST", ":scheme": "http", ":path": INFER, ":authority": "here"}
HEADERS["content-type"] = "application/grpc"
SERVING, NOT_SERVING = b"\0\0\0\0\2\x08\1", b"\0\0\0\0\2\x08\2"
fuzz = settings(max_examples=int(os.environ.get("OUTSIZE_FUZZ_EXAMPLES", 200)))


def request(*values):
    return message_class("inference.ModelInferRequest")(
        model_name="m",
        inputs=[{"name": "x", "datatype": "INT64", "shape": [len(values)]}],
        raw_input_contents=[np.int64(values).tobytes()],
    ).SerializeToString()


def answer(message):
    reply = message_class("inference.ModelInferResponse").FromString(message)
    return np.frombuffer(reply.raw_output_contents[0], np.int64).tolist()


def prefixed(message, flag=0):
    return struct.pack(">BI", flag, len(message)) + message


def block(**more):
    """It means the same on any connection."""
    return hpack.Encoder().encode([(*item, True) for item in (HEADERS | more).items()])


def headers(stream, **more):
    return f.HeadersFrame(stream, block(**more), flags=["END_HEADERS"])


def call(stream, *values):
    return headers(stream), f.DataFrame(stream, prefixed(request(*values)), flags=["END_STREAM"])


def raw(kind, flags, stream, payload=b""):
    return struct.pack(">IBI", len(payload) << 8 | kind, flags, stream) + payload


class Peer:
    """A client that sends whatever frames it is given."""

    def __init__(self, server, settings=None):
        host, port = server.target.split(":")
        self.socket = socket.create_connection((host, port), WAIT)
        self._incoming, self._decoder = self.socket.makefile("rb"), hpack.Decoder()
        self.send(PREFACE, f.SettingsFrame(0, settings or {}))

    def close(self):
        self._incoming.close()
        self.socket.close()

    def send(self, *frames):
        self.socket.sendall(b"".join(x if type(x) is bytes else x.serialize() for x in frames))

    def frames(self):
        while head := self._incoming.read(9):
            frame, size = f.Frame.parse_frame_header(memoryview(head), strict=True)
            frame.parse_body(memoryview(self._incoming.read(size)))
            if isinstance(frame, f.HeadersFrame):
                frame.headers = dict(self._decoder.decode(frame.data))
            yield frame

    def next(self, kind):
        return next(frame for frame in self.frames() if isinstance(frame, kind))

    def outcome(self):
        """Of the next stream to end: its values, or its status and message."""
        data = b""
        for frame in self.frames():
            data += frame.data if isinstance(frame, f.DataFrame) else b""
            if "END_STREAM" in frame.flags:
                status = int(frame.headers["grpc-status"])
                return (status, frame.headers["grpc-message"]) if status else answer(data[5:])
        pytest.fail("the server hung up")

    def settle(self):
        """Returns what the server has sent in answer to all that it was sent."""
        self.send(f.PingFrame(0, b"settled?"))
        frames = []
        for frame in self.frames():
            if isinstance(frame, f.PingFrame) and "ACK" in frame.flags:
                return frames
            frames.append(frame)
        pytest.fail("the server hung up")


@pytest.fixture
def connect(stage):
    stage.write(1, 2)
    with contextlib.ExitStack() as stack:
        yield lambda *args: stack.enter_context(contextlib.closing(Peer(stage.server, *args)))


def is_empty_handed(server):
    return server.service.bodies.left == server.service.settings.limits.queued_bytes


def test_grpcio_multiplexes_large_and_compressed_calls(stage, connect, refused):
    server = stage.start(limits={"body_bytes": 24 << 20})
    infer = server.channel.unary_unary(INFER)
    asked = [[index] * size for index, size in enumerate([1, 100_000, 3] * 3 + [1] * 100)]
    codings = list(grpc.Compression)
    calls = [infer.future(request(*x), WAIT, compression=codings[x[0] // 3 % 3]) for x in asked]
    assert [answer(c.result()) for c in calls] == [[2 * x[0]] * len(x) for x in asked]
    # It is larger than a window, and ends in an unknown field.
    assert answer(infer(request(4) + b"\x7a\x80\x80\x80\x0a" + bytes(20 << 20), WAIT)) == [8]
    code, message = refused(infer, bytes(25 << 20), compression=grpc.Compression.Gzip)
    assert (code, "decompressed" in message) == ("RESOURCE_EXHAUSTED", True)
    for method, size in (
        ("/grpc.health.v1.Health/Check", 1024),
        ("/tensorflow.serving.ModelService/GetModelStatus", 65536),
    ):
        _, message = refused(server.channel.unary_unary(method), bytes(size + 1))
        assert message == f"the request is over this call's limit of {size:,} bytes."
    assert refused(server.channel.unary_unary("/a/é"), b"")[0] == "UNIMPLEMENTED"
    stage.until(lambda: is_empty_handed(server))


def test_replies_keep_to_the_windows_that_a_strict_client_gives(stage, connect):
    host, port = stage.start().target.split(":")
    client = h2.connection.H2Connection(h2.config.H2Configuration(client_side=True))
    client.initiate_connection()
    codes = h2.settings.SettingCodes
    client.update_settings({codes.INITIAL_WINDOW_SIZE: 5000, codes.HEADER_TABLE_SIZE: 0})
    asked = {stream: list(range(stream, stream + 1500)) for stream in range(1, 11, 2)}
    for stream, values in asked.items():
        client.send_headers(stream, HEADERS.items())
        client.send_data(stream, prefixed(request(*values)), end_stream=True, pad_length=7)
    got = dict.fromkeys(asked, b"")
    with socket.create_connection((host, port), WAIT) as link:
        while client.open_outbound_streams:
            link.sendall(client.data_to_send())
            for event in client.receive_data(link.recv(65536) or pytest.fail("it hung up")):
                if isinstance(event, h2.events.DataReceived):
                    got[event.stream_id] += event.data
                    client.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
    assert {k: answer(v[5:]) for k, v in got.items()} == {
        stream: [2 * x for x in values] for stream, values in asked.items()
    }


def test_a_stalled_reply_goes_on_when_the_settings_change_or_is_given_up(stage, connect):
    server = stage.start()
    peer = connect({f.SettingsFrame.INITIAL_WINDOW_SIZE: 0})
    peer.send(*call(1, 5))
    peer.next(f.HeadersFrame)
    assert (peer.settle(), is_empty_handed(server)) == ([], False)
    peer.send(f.SettingsFrame(0, {f.SettingsFrame.INITIAL_WINDOW_SIZE: 100}))
    assert peer.outcome() == [10]
    server = stage.start(limits={"read_seconds": 0.3})
    peer = connect({f.SettingsFrame.INITIAL_WINDOW_SIZE: 0})
    peer.send(*call(1, 5))
    assert peer.next(f.RstStreamFrame).error_code == 8
    stage.until(lambda: is_empty_handed(server))


def test_a_reply_counts_in_full_until_its_last_byte_is_taken(stage, connect):
    server, values = stage.start(), range(1000)
    asked = request(*values)
    size = 5 + len(server.channel.unary_unary(INFER)(asked, WAIT))
    peer = connect({f.SettingsFrame.INITIAL_WINDOW_SIZE: size - 1})
    peer.send(*call(1, *values))
    assert len(peer.next(f.DataFrame).data) == size - 1
    peer.settle()
    held = server.service.settings.limits.queued_bytes - server.service.bodies.left
    assert held == 5 + len(asked) + size
    peer.send(f.WindowUpdateFrame(1, 1))
    assert peer.next(f.HeadersFrame).headers == {"grpc-status": "0"}
    stage.until(lambda: is_empty_handed(server))


def probe(stream, method):
    path = {":path": f"/grpc.health.v1.Health/{method}"}
    return headers(stream, **path), f.DataFrame(stream, prefixed(b""), flags=["END_STREAM"])


def test_probes_and_calls_take_no_room_from_each_other(stage, connect):
    server = stage.start(limits={"connections": 1, "body_bytes": 1000, "queued_bytes": 2000})
    peer = connect()
    for stream in (1, 3, 5, 7):
        peer.send(*probe(stream, "Watch"))
        assert peer.next(f.DataFrame).data == SERVING
    peer.send(*call(9, 1))
    assert peer.outcome() == [2]
    peer.send(f.RstStreamFrame(1, 8))
    for stream in (11, 13, 15, 17):
        peer.send(headers(stream), f.DataFrame(stream, prefixed(bytes(495))))
    peer.settle()
    assert server.service.bodies.left == 0
    peer.send(*probe(19, "Watch"))
    assert "grpc-status" not in peer.next(f.HeadersFrame).headers
    assert peer.next(f.DataFrame).data == SERVING
    peer.send(*probe(21, "Check"))
    assert peer.outcome() == (14, "the server is at its --max_connections.")


@pytest.mark.parametrize("text", ["50% of " * 200 + "it", "é" * 2000, "a" * 999 + "😀" * 999])
def test_a_long_message_is_cut_only_where_a_proxy_would_refuse_it(text):
    sent = wire.refusal(invalid(text))
    message = unquote(dict(hpack.Decoder().decode(sent))["grpc-message"], errors="strict")
    assert len(sent) < 4000
    if text.isascii():
        assert message == text
    else:
        assert message == text[: max(len(message) - 3, 400)] + "..."


def test_a_call_may_come_in_any_pieces(stage, connect):
    stage.start()
    peer, head, body = connect(), block(), prefixed(request(3))
    frames = [
        f.PriorityFrame(7),
        raw(0x77, 0xFF, 0, b"an extension"),
        f.HeadersFrame(1, head[:3], flags=["PADDED", "PRIORITY"], pad_length=9).serialize(),
        f.ContinuationFrame(1, head[3:9]),
        f.ContinuationFrame(1, head[9:], flags=["END_HEADERS"]),
        *(f.DataFrame(1, bytes([byte]), flags=["PADDED"], pad_length=2) for byte in body),
        f.HeadersFrame(1, b"\0\1a\1b", flags=["END_HEADERS", "END_STREAM"]),
    ]
    peer.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    for byte in b"".join(x if type(x) is bytes else x.serialize() for x in frames):
        peer.send(bytes([byte]))
    assert peer.outcome() == [6]


def test_a_bad_call_is_told_why_and_the_connection_goes_on(stage, connect):
    server = stage.start(limits={"body_bytes": 1000})
    peer, good = connect(), prefixed(request(1))
    for stream, (more, body, code, words) in zip(
        range(1, 99, 2),
        [
            ({":method": "GET"}, b"", 3, "REST is on"),
            ({"content-type": "application/json"}, b"{}", 3, "REST is on"),
            ({"grpc-timeout": "soon"}, good, 3, "a number and a unit"),
            ({"grpc-timeout": "1n"}, good, 4, "gave up"),
            ({}, b"", 3, "no request"),
            ({}, good[:-1], 3, "cut short"),
            ({}, good * 2, 3, "more than one"),
            ({}, prefixed(b"", 1), 12, "not supported"),
            ({"grpc-encoding": "zstd"}, prefixed(b"", 1), 12, '"zstd" is not supported'),
            ({"grpc-encoding": "gzip"}, prefixed(gzip.compress(b"a")[:-1], 1), 3, "not whole"),
        ],
        strict=False,
    ):
        peer.send(headers(stream, **more), f.DataFrame(stream, body, flags=["END_STREAM"]))
        status, message = peer.outcome()
        assert (status, words in message) == (code, True), message
    peer.settle()
    for stream, frames, fault in [
        (101, [headers(101, Upper="case")], 1),
        (103, [headers(103, **{":late": "pseudo"})], 1),
        (105, [headers(105), f.WindowUpdateFrame(105, 2**31 - 1)], 3),
        (107, [headers(107), headers(107)], 1),
    ]:
        peer.send(*frames)
        reset = peer.next(f.RstStreamFrame)
        assert (reset.stream_id, reset.error_code) == (stream, fault)
    peer.send(*call(109, 4))
    assert (peer.outcome(), stage.calls()) == ([8], [[4]])
    stage.until(lambda: is_empty_handed(server))


def test_limits_act_before_a_body_arrives(stage, connect):
    server = stage.start(limits={"body_bytes": 1000, "queued_bytes": 2000}, network={"token": b"t"})
    peer, token = connect(), {"authorization": "Bearer t"}
    peer.send(headers(1))
    assert peer.outcome()[0] == 16
    assert peer.next(f.RstStreamFrame).error_code == 0
    peer.send(headers(3, **token), f.DataFrame(3, prefixed(bytes(1001))[:5]))
    assert peer.outcome()[0] == 8
    for stream in (9, 11):
        peer.send(headers(stream, **token), f.DataFrame(stream, prefixed(bytes(900))[:-1]))
    peer.send(headers(13, **token), f.DataFrame(13, prefixed(bytes(900))[:5]))
    assert peer.outcome() == (14, "the server is at its --max_queued_bytes.")
    peer.close()
    stage.until(lambda: server.service.bodies.left == 2000)


def test_the_server_itself_enforces_a_deadline_and_a_reset(stage, connect):
    stage.start()
    peer, release = connect(), stage.occupy()
    peer.send(headers(1, **{"grpc-timeout": "20m"}), call(1, 7)[1])
    assert peer.outcome()[0] == 4
    peer.send(*call(3, 8))
    stage.until(stage.queued)
    peer.send(f.RstStreamFrame(3, 8))
    stage.until(lambda: not stage.queued())
    release()
    assert (stage.predict(9), stage.calls()) == (18, [[9]])


def test_channel_arguments_limit_streams_and_sizes(stage, connect):
    stage.start(network={"channel": Channel(streams=1, receive_bytes=200, send_bytes=100)})
    peer = connect()
    assert peer.next(f.SettingsFrame).settings[f.SettingsFrame.MAX_CONCURRENT_STREAMS] == 1
    peer.send(headers(1), *call(3, 1))
    reset = peer.next(f.RstStreamFrame)
    assert (reset.stream_id, reset.error_code) == (3, 7)
    peer.send(call(1, *range(15))[1])
    assert "max_send_message_length" in peer.outcome()[1]
    peer.send(*call(5, *range(30)))
    assert "limit of 200 bytes" in peer.outcome()[1]


BOMB = hpack.Encoder().encode([("a", "b" * 4000)] * 20)
FAULTS = {
    "a huge frame": (raw(0, 0, 1, bytes(16385)), 6),
    "data on stream 0": (raw(0, 0, 0), 1),
    "data on an unopened stream": (raw(0, 0, 1), 1),
    "a reset of an unopened stream": (raw(3, 0, 1, bytes(4)), 1),
    "an even stream": (headers(2).serialize(), 1),
    "too much padding": (raw(1, 0xC, 1, b"\5a"), 1),
    "a stray continuation": (raw(9, 4, 1), 1),
    "an interrupted block": (raw(1, 0, 1) + raw(6, 0, 0, bytes(8)), 1),
    "a block on two streams": (raw(1, 0, 1) + raw(9, 4, 3), 1),
    "a push": (raw(5, 4, 1, bytes(4)), 1),
    "a short ping": (raw(6, 0, 0), 6),
    "a ping on a stream": (raw(6, 0, 1, bytes(8)), 1),
    "half a setting": (raw(4, 0, 0, bytes(3)), 6),
    "a tiny frame size": (raw(4, 0, 0, b"\0\5\0\0\0\1"), 1),
    "a huge initial window": (raw(4, 0, 0, b"\0\4\x80\0\0\0"), 3),
    "an empty window update": (raw(8, 0, 0, bytes(4)), 1),
    "an overflowing window": (raw(8, 0, 0, b"\x7f\xff\xff\xff"), 3),
    "a bad index": (raw(1, 4, 1, b"\xff\x7f"), 9),
    "endless resizes": (raw(1, 4, 1, b"\x20" * 9999), 9),
    "headers that expand": (raw(1, 4, 1, BOMB), 11),
    "endless headers": (raw(1, 0, 1) + raw(9, 0, 1, bytes(16384)) * 5, 11),
    "endless continuations": (raw(1, 0, 1) + raw(9, 0, 1) * 65, 11),
    "a flood of pings": (raw(6, 0, 0, bytes(8)) * 200, 11),
    "a flood of settings": (raw(4, 0, 0) * 200, 11),
    "a flood of empty data": (headers(1).serialize() + raw(0, 0, 1) * 200, 11),
    "a flood of resets": (
        b"".join(headers(n).serialize() + raw(3, 0, n, bytes(4)) for n in range(1, 400, 2)),
        11,
    ),
}


def test_a_client_that_breaks_the_rules_is_told_and_dropped(stage, connect, monkeypatch, caplog):
    monkeypatch.setattr(lifetime, "_BURST", 100)
    monkeypatch.setattr(lifetime, "_PER_SECOND", 0)
    server = stage.start()
    for name, (sent, fault) in FAULTS.items():
        (peer := connect()).send(sent)
        last = list(peer.frames())[-1]
        assert (name, last.error_code, bool(last.additional_data)) == (name, fault, True)
    peer = connect()
    for stream in range(1, 400, 2):  # Calls earn the frames that go with them.
        peer.send(*call(stream, 1), f.PingFrame(0), f.WindowUpdateFrame(0, 99))
        assert peer.outcome() == [2]
    stage.until(lambda: is_empty_handed(server))
    assert not caplog.text


def test_slow_and_silent_clients_are_dropped(stage, connect):
    host, port = stage.start(limits={"read_seconds": 0.2}).target.split(":")
    with socket.create_connection((host, port), WAIT) as silent:
        (halfway := connect()).send(raw(1, 0, 1))
        assert silent.recv(1) == b""
        assert list(halfway.frames())
    channel = Channel(ping_seconds=0.01, ping_timeout_seconds=0.01)
    stage.start(limits={"read_seconds": 0.2}, network={"channel": channel})
    assert isinstance(list(connect().frames())[-1], f.PingFrame)


def test_a_client_that_reads_nothing_is_dropped(stage, connect):
    server = stage.start(limits={"read_seconds": 0.2})
    peer, streams = connect(), iter(range(1, 2**31, 2))
    refused = block(**{":path": "/" + "é" * 80})
    with pytest.raises(ConnectionError):
        stage.until(lambda: peer.send(*(raw(1, 5, next(streams), refused) for _ in range(999))))
    stage.until(lambda: is_empty_handed(server))


def test_stopping_loses_no_call_that_was_on_its_way(stage, connect, monkeypatch):
    monkeypatch.setattr(lifetime, "_COURTESY_SECONDS", WAIT)
    server = stage.start()
    peer, release = connect(), stage.occupy()
    peer.settle()
    stopping = server.begin_stopping()
    assert peer.next(f.GoAwayFrame).last_stream_id == 2**31 - 1
    echo = f.PingFrame(0, peer.next(f.PingFrame).opaque_data, flags=["ACK"])
    peer.send(*probe(1, "Watch"))
    assert peer.next(f.DataFrame).data == NOT_SERVING
    peer.send(*call(3, 5), echo)
    assert peer.next(f.GoAwayFrame).last_stream_id == 3
    peer.send(*call(5, 6))
    assert peer.next(f.RstStreamFrame).error_code == 7, "which a client may safely retry"
    release()
    assert (peer.outcome(), list(peer.frames())) == ([10], [])
    peer.close()
    stopping.result(WAIT)


def test_grpcio_loses_nothing_when_connections_are_renewed(stage, connect, monkeypatch):
    monkeypatch.setattr(lifetime, "_COURTESY_SECONDS", WAIT)
    warnings, next_step = [], Lifetime.next_step

    def spy(*args):
        if (step := next_step(*args)) is Step.WARN:
            warnings.append(step)
        return step

    monkeypatch.setattr(Lifetime, "next_step", spy)
    server = stage.start(limits={"read_seconds": 1}, network={"channel": Channel(age_seconds=0.01)})
    infer = server.channel.unary_unary(INFER)
    while len(warnings) < 2:
        calls = [infer.future(request(x), WAIT) for x in range(8)]
        assert [answer(c.result()) for c in calls] == [[2 * x] for x in range(8)]


@pytest.mark.parametrize(
    ("channel", "state", "step"),
    [
        ({}, {}, None),
        ({"idle_seconds": 9}, {}, Step.WARN),
        ({"idle_seconds": 9}, {"idle": float("inf")}, None),
        ({"age_seconds": 5, "grace_seconds": 4}, {}, Step.ABORT),
        ({}, {"warned": 8}, Step.SEAL),
        ({}, {"warned": 8, "is_sealed": True}, None),
        ({}, {"hung_up": 8}, Step.CLOSE),
        ({}, {"hung_up": 8, "heard": 9.5}, None),
        ({}, {"hung_up": -21, "heard": 9.5}, Step.ABORT),
    ],
)
def test_what_a_connection_is_due_after_ten_seconds(channel, state, step):
    times = {"born": 0, "heard": 0, "midway": float("inf"), "idle": 0} | state
    assert Lifetime(Channel(**channel), 30, **times).next_step(10, float("inf")) is step


def test_curl_gets_an_answer_or_is_sent_to_the_other_port(stage, connect):
    command = ["curl", "-sS", f"-m{WAIT}", f"http://{stage.start().target}{INFER}"]
    assert b"REST is on the --rest_api_port" in subprocess.check_output(command)
    command += [
        "--http2-prior-knowledge",
        "-Hcontent-type: application/grpc",
        "--data-binary",
        "@-",
    ]
    assert answer(subprocess.check_output(command, input=prefixed(request(4)))[5:]) == [8]


@pytest.mark.skipif(not shutil.which("h2load"), reason="needs h2load")
def test_h2load_with_many_streams_and_small_windows(stage, connect):
    server, message = stage.start(), request(*range(200))
    (stage.folder / "body").write_bytes(prefixed(message))
    command = ["h2load", "-n300", "-c3", "-m50", "-w10", "-W16", "-d", stage.folder / "body"]
    command += ["-Hcontent-type: application/grpc", f"http://{server.target}{INFER}"]
    said = subprocess.check_output(command, text=True, timeout=WAIT)
    assert "300 succeeded" in said
    assert f"({300 * (5 + len(server.channel.unary_unary(INFER)(message, WAIT)))}) data" in said


def test_a_unix_socket_replaces_a_dead_one_but_no_live_one(stage, connect):
    path = stage.folder / "grpc"
    with socket.socket(socket.AF_UNIX) as dead:
        dead.bind(str(path))
    server = stage.start(network={"grpc_socket": path})
    with pytest.raises(ArgumentError, match="Choose another --grpc_socket_path"):
        stage.start(network={"grpc_socket": path})
    with grpc.insecure_channel(f"unix:{path}") as channel:
        assert answer(channel.unary_unary(INFER)(request(1), WAIT)) == [2]
    server.close()
    assert not path.exists()


fields = st.tuples(st.sampled_from("ab"), st.sampled_from(["1", "2", "3" * 60]), st.booleans())


@fuzz
@given(st.lists(st.lists(fields, max_size=2) | st.sampled_from([0, 100, 300]), max_size=20))
def test_a_remembered_block_means_what_the_encoder_meant(steps):
    encoder, reader = hpack.Encoder(), HeaderReader()
    start = [(":method", "POST", False), (":scheme", "http", False), (":path", "/", False)]
    for step in steps:
        if isinstance(step, int):
            encoder.header_table_size, step = step, []
        for _ in range(2):
            wanted = {name.encode(): value.encode() for name, value, _ in start + step}
            assert reader.read(encoder.encode(start + step)) == wanted


streams = st.sampled_from([1, 1, 3, 3, 5, 0, 2])
payloads = st.binary(max_size=9) | st.sampled_from(
    [block(), prefixed(request(1)), b"\0\0\0\1", b"\0\4\0\0\0\1", b"\x7f\xff\xff\xff", bytes(8)]
)
flags = st.sampled_from([0, 1, 4, 5]) | st.integers(0, 255)
frames = st.one_of(
    st.builds(raw, st.integers(0, 10), flags, streams, payloads),
    st.builds(raw, st.just(1), st.just(4), streams, st.just(block())),
    st.builds(raw, st.just(0), st.sampled_from([0, 1]), streams, payloads),
    st.builds(raw, st.sampled_from([3, 8]), st.just(0), streams, st.just(b"\0\0\0\1")),
    streams.filter(bool).map(lambda n: b"".join(frame.serialize() for frame in call(n, 1))),
)


def test_no_frames_make_the_server_fail_or_leak(stage, connect, caplog):
    server = stage.start()

    @fuzz
    @given(st.lists(frames, max_size=8), st.integers(0, 400), st.binary(max_size=1))
    def send(sent, at, damage):
        data = b"".join(sent)
        with contextlib.closing(Peer(server)) as peer:
            # The zeros complete any frame, and then are an error.
            peer.send(data[:at] + damage + data[at + len(damage) :], bytes(16384 + 18))
            *said, last = peer.frames()
        assert isinstance(last, f.GoAwayFrame)
        assert all(getattr(frame, "headers", {}).get("grpc-status") != "13" for frame in said)

    send()
    stage.until(lambda: is_empty_handed(server))
    assert (stage.predict(), caplog.text) == (2, "")
