"""The diagnosis, on made-up machines and on this one."""

import dataclasses
import warnings

import pytest
import torch

from rl_server.training.devices import choose_device
from rl_server.training.gpus import Machine
from rl_shared.errors import InputError
from tests.support.learners import settings

SOUND = Machine("2.13.0", "13.0", (13, 1), None, False, ("RTX 4070", "RTX 4070"))
FAULTS = [
    ({"torch_cuda": None}, "built without CUDA", "Install a CUDA build"),
    ({"torch_cuda": None, "in_container": True}, "built without CUDA", "docker-compose.gpu.yml"),
    ({"driver_cuda": None}, "no NVIDIA driver", "nvidia-smi"),
    ({"driver_cuda": None, "in_container": True}, "container has no access", "Container Toolkit"),
    ({"driver_cuda": (12, 4)}, "too old: it supports CUDA 12.4, and torch needs 13.0", "Upgrade the driver"),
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


def test_torchs_own_complaint_is_kept_and_not_printed(monkeypatch, recwarn):
    said = "CUDA initialization: Error 804 (Triggered internally at CUDAFunctions.cpp:109.)"
    monkeypatch.setattr(torch.cuda, "is_available", lambda: warnings.warn(said, stacklevel=1))
    assert (Machine.here().torch_message, len(recwarn)) == ("CUDA initialization: Error 804", 0)


def test_on_this_machine_auto_agrees_with_torch():
    assert (choose_device(settings()).device.type == "cuda") == torch.cuda.is_available()
