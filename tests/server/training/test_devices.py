"""The diagnosis, on made-up machines and on this one."""

import dataclasses
import os
import subprocess
import sys
import warnings

import pytest
import torch

from rl_server.cli import doctor
from rl_server.training import gpus
from rl_server.training.devices import choose_device
from rl_server.training.gpus import Machine
from rl_shared.errors import InputError
from tests.support.learners import settings

SOUND = Machine("2.13.0", "13.0", (13, 1), None, False, ("RTX 4070", "RTX 4070"))
FAULTS = [
    ({"torch_cuda": None}, "built without CUDA", r"Install a CUDA build: `pip install torch==2.13.0\+cu130"),
    ({"torch_cuda": None, "in_container": True}, "built without CUDA", "docker-compose.gpu.yml"),
    ({"driver_cuda": None}, "no NVIDIA driver", "nvidia-smi"),
    ({"driver_cuda": None, "in_container": True}, "container has no access", "Container Toolkit"),
    ({"driver_cuda": (12, 4)}, "too old: it supports CUDA 12.4, and torch needs 13.0", "Upgrade the driver"),
    ({"driver_cuda": (12, 4)}, "too old", "V100 needs in any case.*/whl/cu126`"),
    ({"driver_cuda": (11, 8)}, "too old", "Upgrade the driver, or use --device cpu"),
    ({"visible_devices": ""}, "hides every GPU", "Unset"),
    ({"visible_devices": " -1"}, "hides every GPU", "Unset"),
    ({"visible_devices": "1, 0,1"}, "names a GPU twice", "Set it to 1,0"),
    ({"visible_devices": "7"}, "no GPU with CUDA_VISIBLE_DEVICES = '7'", "nvidia-smi -L"),
    ({"torch_message": "no kernel image"}, r"no GPU \(no kernel image\)", "reboot"),
]


@pytest.fixture
def choose(monkeypatch):
    def choose(*assignments, **facts):
        monkeypatch.setattr(Machine, "here", lambda: dataclasses.replace(SOUND, **facts))
        return choose_device(settings(*assignments))

    return choose


@pytest.mark.parametrize(("facts", "cause", "fix"), FAULTS)
def test_cuda_fails_with_the_cause_and_auto_says_why_it_took_the_cpu(choose, facts, cause, fix):
    with pytest.raises(InputError, match=f"{cause}.*{fix}") as refusal:
        choose("device=cuda", gpus=(), **facts)
    fallback = choose("device=auto", gpus=(), **facts)
    assert fallback.device.type == "cpu"
    assert f"{fallback.reason}. {fallback.fix}" in str(refusal.value)


@pytest.mark.parametrize("device", ["device=auto", "device=cuda"])
def test_a_gpu_that_torch_can_use_is_taken_and_never_shared_unawares(choose, device):
    assert choose(device, "learners=2", visible_devices="1,0,")[:2] == (
        torch.device("cuda:0"),
        "torch can use the RTX 4070",
    )
    with pytest.raises(InputError, match="3 learners need a GPU each, but torch can use 2"):
        choose(device, "learners=3")
    with pytest.raises(InputError, match="names a GPU twice"):
        choose(device, visible_devices="0,0")
    assert choose(device, "learners=3", "ray_address=head").device.type == "cuda"
    assert choose("device=cpu", "learners=3", visible_devices="0,0").device.type == "cpu"


CUDA_13 = "13.0", "sm_75 sm_80 sm_86 sm_90 sm_100 sm_120"
CUDA_12 = "12.6", "sm_50 sm_60 sm_70 sm_75 sm_80 sm_86 sm_90"


@pytest.fixture
def plug_in(monkeypatch):
    """Makes torch report a CUDA build and some cards, as it does on a machine that has them."""

    def plug_in(build, *cards):
        answers = {
            "is_available": lambda: True,
            "device_count": lambda: len(cards),
            "get_device_name": lambda index: cards[index][0],
            "get_device_capability": lambda index: cards[index][1],
            "get_arch_list": build[1].split,
        }
        for name, answer in answers.items():
            monkeypatch.setattr(torch.cuda, name, answer)
        monkeypatch.setattr(torch, "__version__", "2.13.0+any")
        monkeypatch.setattr(torch.version, "cuda", build[0])
        monkeypatch.setattr(torch, "ones", lambda size, device: torch.zeros(size))
        monkeypatch.setattr(gpus, "_driver_cuda", lambda: (13, 0))
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    return plug_in


@pytest.mark.parametrize(
    ("build", "card", "needed"),
    [
        (CUDA_13, ("GTX 1080", (6, 1)), "cu126"),
        (CUDA_13, ("V100", (7, 0)), "cu126"),
        (CUDA_12, ("RTX 5090", (12, 0)), "cu130"),
    ],
)
def test_a_card_that_the_build_lacks_is_named_with_the_build_that_has_it(plug_in, build, card, needed):
    plug_in(build, card)
    cause = (
        f"no code for the {card[0]} (compute capability {card[1][0]}.{card[1][1]}), which needs the {needed}"
    )
    command = f"pip install torch==2.13.0+{needed} --index-url https://download.pytorch.org/whl/{needed}"
    at_the_start = choose_device(settings())
    assert (at_the_start.device.type, cause in at_the_start.reason) == ("cpu", True)
    for device, fails in ("device=auto", False), ("device=cuda", True):
        (finding,) = (each for each in doctor.examine(settings(device, "port=0")) if cause in str(each))
        assert (finding.failed, command in str(finding)) == (fails, True)


@pytest.mark.parametrize(
    ("build", "capability"),
    [(CUDA_12, (6, 1)), (CUDA_13, (7, 5)), (CUDA_13, (8, 9)), (("13.0", "sm_120 compute_120"), (13, 0))],
)
def test_a_card_that_the_build_covers_is_used(plug_in, build, capability):
    plug_in(build, ("card", capability))
    assert choose_device(settings()).device.type == "cuda"


def test_no_build_is_advised_for_a_card_that_none_has(plug_in):
    plug_in(CUDA_13, ("K80", (3, 7)))
    assert choose_device(settings()).reason.endswith("K80 (compute capability 3.7), and nor has any other")


def test_an_old_second_card_gets_no_learner(plug_in):
    plug_in(CUDA_13, ("RTX 4070", (8, 9)), ("GTX 1080", (6, 1)))
    assert choose_device(settings()).device.type == "cuda"
    with pytest.raises(InputError, match="2 learners need a GPU each, but torch can use 1"):
        choose_device(settings("learners=2"))


def test_torch_loads_with_the_kernels_that_need_a_compiler_turned_off():
    script = """
import os, sys
def watch(event, arguments):
    if event == "import" and arguments[0] == "torch":
        print(os.environ.get("TORCH_DISABLE_NATIVE_JIT"))
sys.addaudithook(watch)
import rl_server.training.devices
from torch._native.common_utils import check_native_jit_disabled
print(check_native_jit_disabled())
"""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("TORCH_")}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment).split() == [b"1", b"True"]


def test_torchs_own_complaint_is_kept_and_not_printed(monkeypatch, recwarn):
    said = "CUDA initialization: Error 804 (Triggered internally at CUDAFunctions.cpp:109.)"
    monkeypatch.setattr(torch.cuda, "is_available", lambda: warnings.warn(said, stacklevel=1))
    assert (Machine.here().torch_message, len(recwarn)) == ("CUDA initialization: Error 804", 0)


def test_on_this_machine_auto_agrees_with_torch():
    assert (choose_device(settings()).device.type == "cuda") == torch.cuda.is_available()
