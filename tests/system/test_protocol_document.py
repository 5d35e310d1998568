"""A client that follows docs/protocol.md in plain integers, and shares no code with the real one."""

import hashlib
import math
import struct

import msgpack
import numpy as np
import zstandard
from websockets.sync.client import connect

from tests.support.server import TOKEN

LOW_RANK, DENSE, BULK, ROUND = 1, 2, 3, 4


def planes(code, values):
    raw, size = struct.pack(f"<{len(values)}{code}", *values), struct.calcsize(code)
    return b"".join(raw[plane::size] for plane in range(size))


class Bits:
    def __init__(self, data):
        self.data, self.text, self.at = data, "".join(f"{byte:08b}" for byte in data), 0

    def number(self, width):
        self.at += width
        return int("0" + self.text[self.at - width : self.at], 2)

    def subset(self, size):
        count = self.number(size.bit_length())
        length, listed = min(count, size - count), []
        if length:
            low, highs = ((size - length) // length).bit_length() - 1, []
            for _ in range(length):
                highs.append(self.text.index("1", self.at) - self.at)
                self.at += highs[-1] + 1
            for high in highs:
                listed.append((listed[-1] + 1 if listed else 0) + (high << low) + self.number(low))
        return sorted(set(range(size)) - set(listed)) if 2 * count > size else listed

    def integers(self, size):
        shift, values = self.number(5), [0] * size
        growing = self.subset(size)
        for place in growing:
            values[place] = -1 if self.number(1) else 1
        while growing := [growing[i] for i in self.subset(len(growing))]:
            for place in growing:
                values[place] = 2 * values[place] + (1 if values[place] > 0 else -1) * self.number(1)
        return [value << shift for value in values]

    def rest(self):
        return self.data[(self.at + 7) // 8 :]


def read_edits(data, tensors):
    """Each is its kind, its tensor and what follows."""
    bits, index_bits, edits = Bits(data), len(tensors).bit_length(), []
    while kind := bits.number(3):
        tensor = bits.number(index_bits)
        shape = tensors[tensor]["shape"]
        size, rows = math.prod(shape), shape[0] if len(shape) > 1 else 1
        if kind == LOW_RANK:
            bias, rank = bits.number(index_bits) - 1, bits.number(6) + 1
            fields = [bias, size // rows, bits.integers(rank)]
            for side in (rows, size // rows + (bias >= 0)):
                fields += [used := bits.subset(side), bits.integers(rank * len(used))]
        else:
            fields = bits.integers(size) if kind == DENSE else [bits.number(5)]
        edits.append((kind, tensor, fields))
    raw = zstandard.decompress(bits.rest()) if bits.rest() else b""
    for kind, tensor, fields in edits:
        if kind == BULK:
            size = math.prod(tensors[tensor]["shape"])
            own, raw, shift = raw[: 4 * size], raw[4 * size :], fields[0]
            zigzags = (int.from_bytes(own[i::size], "little") for i in range(size))
            fields[:] = (((z >> 1) ^ -(z & 1)) << shift for z in zigzags)
    return edits


class PaperClient:
    def __init__(self, socket):
        self.socket, self.sequence, self.version, self.kinds = socket, 0, None, set()
        box = {"kind": "box", "shape": [2], "dtype": "float32", "low": [-1], "high": [1]}
        choice = {"kind": "discrete", "n": 2, "start": 0}
        hello = {"protocol": 1, "token": TOKEN, "client": b"0123456789abcdef", "max_download_bps": 1_000_000}
        self.send(type="hello", observation_space=box, action_space=choice, unheard_of=[1], **hello)
        self.model = self.receive()["model"]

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
        data = message["data"]
        if message["type"] == "keyframe":
            data = self.chunks = (self.chunks if message.get("offset") else b"") + data
            if len(data) < message["size"]:
                return
            self.words = self.seeded()
        self.edit(data)
        assert hashlib.sha256(b"".join(map(self.raw, self.words))).digest()[:8] == message["checksum"]
        self.version = message["version"]

    def edit(self, data):
        for kind, tensor, fields in read_edits(data, self.model["tensors"]):
            self.kinds.add(kind)
            words = self.words[tensor]
            if kind == ROUND:
                words[:] = [(word + (1 << fields[0] >> 1)) & (-1 << fields[0]) for word in words]
            elif kind != LOW_RANK:
                words[:] = map(sum, zip(words, fields, strict=True))
            else:
                bias, width, multipliers, rows, left, columns, right = fields
                for k, i, j in np.ndindex(len(multipliers), len(rows), len(columns)):
                    change = multipliers[k] * left[k * len(rows) + i] * right[k * len(columns) + j]
                    if columns[j] < width:
                        words[rows[i] * width + columns[j]] += change
                    else:
                        self.words[bias][rows[i]] += change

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


def follow(client, until, rng=None):
    """With `rng` it plays too."""
    grant = None
    while client.version is None or client.version < until:
        message = client.receive()
        if message["type"] == "grant":
            grant = message
        else:
            client.apply(message)
        fresh = grant and client.version is not None and client.version >= grant["min_version"]
        if rng and fresh and grant["steps"]:
            client.upload(grant["steps"], rng)
            grant = None


def test_a_client_written_from_the_document_trains_and_follows_the_stream(serve):
    server = serve("train.lr=0.01", "train.epochs=8")
    with connect(server.url, proxy=None) as socket:
        follow(PaperClient(socket), 40, np.random.default_rng(0))
    assert server.policy()["return_mean"] > 0.85
    assert server.policy()["steps_dropped"] == {}


def test_a_client_written_from_the_document_joins_by_a_keyframe_with_every_kind_of_edit(serve, tmp_path):
    first = serve("model.hidden=96,96", f"data_dir={tmp_path}")
    with connect(first.url, proxy=None) as socket:
        follow(PaperClient(socket), 2, np.random.default_rng(0))
    first.stop()
    heir = serve("model.hidden=96,96", f"start_from={tmp_path}")
    with connect(heir.url, proxy=None) as socket:  # Inherited weights come from no seed.
        follow(client := PaperClient(socket), 2, np.random.default_rng(0))
    assert len(client.chunks) > 4096
    assert client.kinds == {LOW_RANK, DENSE, BULK, ROUND}
