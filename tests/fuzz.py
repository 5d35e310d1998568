"""Coverage-guided fuzzing of the decoders: `make fuzz`. Arguments go to libFuzzer."""

import sys
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["rl_shared"]):
    from tests.support.decoders import DECODERS, feed

NAMES = list(DECODERS)
FOLDER = Path(__file__).parents[1] / ".fuzz"


def one_input(data):
    """Its first byte chooses the decoder."""
    if data:
        feed(NAMES[data[0] % len(NAMES)], data[1:])


if __name__ == "__main__":
    (corpus := FOLDER / "corpus").mkdir(parents=True, exist_ok=True)
    for index, (_, valid) in enumerate(DECODERS.values()):
        (corpus / f"valid-{index}").write_bytes(bytes([index]) + valid)
    options = f"-artifact_prefix={FOLDER}/", "-max_total_time=600", "-timeout=10", "-max_len=8192"
    atheris.Setup([sys.argv[0], str(corpus), *options, *sys.argv[1:]], one_input)
    atheris.Fuzz()
