"""A client that follows docs/protocol.md in plain integers, and shares no code with the real one."""

import hashlib
import math
import struct

import msgpack
import numpy as np
import zstandard
from websockets.sync.client import connect

from tests.support.server import TOKEN


def planes(code, values):
    raw, size = struct.pack(f"<{len(values)}{code}", *values), struct.calcsize(code)
    return b"".join(raw[plane::size] for plane in range(size))


def numbers(data):
    raw = zstandard.decompress(data)
    count = len(raw) // 4
    for z in (int.from_bytes(raw[i::count], "little") for i in range(count)):
        yield (z >> 1) ^ -(z & 1)


class PaperClient:
    def __init__(self, socket):
        self.socket, self.sequence, self.version = socket, 0, 0
        box = {"kind": "box", "shape": [2], "dtype": "float32", "low": [-1], "high": [1]}
        choice = {"kind": "discrete", "n": 2, "start": 0}
        hello = {"protocol": 1, "token": TOKEN, "client": b"0123456789abcdef", "max_download_bps": 64_000}
        self.send(type="hello", observation_space=box, action_space=choice, unheard_of=[1], **hello)
        self.model = self.receive()["model"]
        self.start_again()

    def start_again(self):
        self.words = self.seeded()
        if self.model.get("edits"):
            self.edit(self.model["edits"])

    def send(self, **message):
        self.socket.send(msgpack.packb(message))

    def receive(self):
        parts = b""
        while (message := msgpack.unpackb(self.socket.recv()))["type"] == "part":
            parts += message["data"]
            if message["last"]:
                return msgpack.unpackb(parts)
        return message

    def seeded(self):
        words = []
        for tensor in self.model["tensors"]:
            noise = hashlib.shake_128(self.model["seed"] + tensor["name"].encode())
            units = [(2 * byte - 255) * tensor["spread"] for byte in noise.digest(math.prod(tensor["shape"]))]
            if tensor["exact"]:
                units = [
                    struct.unpack("<I", struct.pack("<f", u * 2.0 ** -tensor["exponent"]))[0] for u in units
                ]
            words.append(units)
        return words

    def apply(self, message):
        if message["type"] == "keyframe":
            self.start_again()
        self.edit(message["data"])
        assert hashlib.sha256(b"".join(map(self.raw, self.words))).digest()[:8] == message["checksum"]
        self.version = message["version"]

    def edit(self, data):
        stream = numbers(data)

        def take(count):
            return [next(stream) for _ in range(count)]

        for kind in stream:
            index = next(stream)
            words = self.words[index]
            if kind == 0:
                words[:] = [word + next(stream) for word in words]
                continue
            bias, rank = take(2)
            shape = self.model["tensors"][index]["shape"]
            rows = shape[0] if len(shape) > 1 else 1
            columns = len(words) // rows
            multipliers, left = take(rank), [take(rows) for _ in range(rank)]
            right = [take(columns + (bias >= 0)) for _ in range(rank)]
            for k, row in np.ndindex(rank, rows):
                for column in range(columns):
                    words[row * columns + column] += multipliers[k] * left[k][row] * right[k][column]
                if bias >= 0:
                    self.words[bias][row] += multipliers[k] * left[k][row] * right[k][columns]

    def raw(self, words):
        return struct.pack(f"<{len(words)}I", *(word % 2**32 for word in words))

    def probabilities(self, observations):
        import onnxruntime  # Only now that the server's package has switched its telemetry off.

        runtime, feed = onnxruntime.InferenceSession(zstandard.decompress(self.model["graph"])), {}
        for tensor, words in zip(self.model["tensors"], self.words, strict=True):
            stored = np.frombuffer(self.raw(words), "<f4" if tensor["exact"] else "<i4").astype(np.float32)
            unit = 1 if tensor["exact"] else 2.0 ** -tensor["exponent"]
            feed[tensor["name"]] = (stored * unit).reshape(tensor["shape"])
        odds = np.exp(
            [runtime.run(["distribution"], feed | {"observation": o[None]})[0][0] for o in observations]
        )
        return odds / odds.sum(axis=1, keepdims=True)

    def upload(self, steps, rng):
        """Episodes of one step, which pay 1 for naming the sign of the first observation."""
        observations = rng.uniform(-1, 1, (steps, 2, 2)).astype(np.float32)
        probabilities = self.probabilities(observations[:, 0])
        actions = (rng.random(steps) < probabilities[:, 1]).astype(int)
        rewards = (actions == (observations[:, 0, 0] > 0)).astype(float).tolist()
        self.sequence += 1
        headers = [n for i in range(steps) for n in (1000 * self.sequence + i, 0, 1, self.version, 1, 0)]
        columns = [
            *(planes("I", [steps]), planes("I", headers), planes("f", observations.ravel())),
            *(
                planes("i", actions),
                planes("f", rewards),
                planes("f", np.log(probabilities[range(steps), actions])),
            ),
        ]
        data = zstandard.compress(b"".join(columns))
        self.send(
            type="upload",
            sequence=self.sequence,
            version=self.version,
            data=data,
            outcomes=[{"total": r} for r in rewards],
        )


def test_a_client_written_from_the_document_trains_and_follows_the_stream(serve):
    server, rng = serve("train.lr=0.01", "train.epochs=8"), np.random.default_rng(0)
    with connect(server.url, proxy=None) as socket:
        client, grant = PaperClient(socket), None
        while client.version < 40:
            message = client.receive()
            if message["type"] == "grant":
                grant = message
            else:
                client.apply(message)
            if grant and grant["steps"] and client.version >= grant["min_version"]:
                client.upload(grant["steps"], rng)
                grant = None
    assert server.policy()["return_mean"] > 0.85
    assert server.policy()["steps_dropped"] == {}

    with connect(server.url, proxy=None) as socket:
        late = PaperClient(socket)
        assert late.receive()["type"] == "grant"
        keyframe = late.receive()
        assert keyframe["type"] == "keyframe"
        late.apply(keyframe)
