"""The learner's whole life on a GPU: a real one, or the simulated one that test_simulated_gpu.py loads."""

import copy
import dataclasses

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete, Tuple
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from rl_client import ExportedPolicy
from rl_server.training import devices
from rl_server.training.algo.rollout_batch import RolloutBatch
from rl_server.training.interface import ImitationBatch
from rl_server.training.model.actor_critic import DivergedError
from rl_server.training.model.bodies import ModelError
from rl_server.training.trainer import Trainer
from rl_shared.spaces.layout import Spaces
from rl_shared.weights import delta, edits
from tests.support import models
from tests.support.games import CONTINUOUS, DISCRETE, NESTED, PRIVILEGED, fragment, trains_further
from tests.support.learners import CPU, Loop, settings
from tests.support.server import Server
from tests.support.simulated_gpu import SIMULATED

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

PIXELS = Spaces(Box(0, 255, (16, 16), np.uint8), Discrete(3))


@pytest.fixture
def gpu():
    if hasattr(torch, SIMULATED):
        return torch.device(SIMULATED, 0)
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU; test_simulated_gpu.py runs this on a simulated one")
    return torch.device("cuda", 0)


class TestTheDeviceItself:
    """These hold for CUDA, so they show that the simulation is as strict, and no stricter."""

    @pytest.mark.parametrize(
        "use",
        [
            lambda there, here: there + here,
            lambda there, here: here.add_(there),
            lambda there, here: there @ here,
            lambda there, here: torch.cat([there, here]),
            lambda there, here: torch.stack([there[0], here[0]]),
            lambda there, here: here[0].add_(there[0]),
            lambda there, here: here[there.long()],
            lambda there, here: there.gather(0, here.long()),
            lambda there, here: there.where(here > 0, 0),
            lambda there, _: nn.Linear(2, 2)(there),
            lambda there, _: torch.rand(2, device=there.device, generator=torch.Generator()),
            lambda there, _: there.numpy(),
            lambda there, _: np.asarray(there),
        ],
    )
    def test_it_refuses_mixed_tensors_and_numpy(self, gpu, use):
        with pytest.raises((RuntimeError, TypeError), match="device"):
            use(torch.ones(2, device=gpu), torch.ones(2))

    def test_it_allows_copies_cpu_scalars_and_cpu_indices(self, gpu):
        there = torch.tensor([1.0, 2.0, 3.0], device=gpu)
        there[torch.tensor([0])] = 5
        result = there[torch.tensor([2, 0])] * torch.tensor(2.0) + torch.arange(2, device=gpu)
        assert (result.device, result.tolist(), float(result.sum())) == (gpu, [6, 11], 17)
        assert torch.zeros(2).copy_(result).numpy().tolist() == result.cpu().numpy().tolist() == [6, 11]
        assert there[:2].copy_(torch.ones(2)).device == gpu
        assert there.tolist() == [1, 1, 3]

    def test_a_module_keeps_its_tied_weights_and_its_gradients_stay_on_the_device(self, gpu):
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
        model[1].weight = model[0].weight
        moved = copy.deepcopy(model).to(gpu)
        model(torch.ones(2)).sum().backward(), moved(torch.ones(2, device=gpu)).sum().backward()
        assert moved[0].weight.grad.device == gpu
        torch.testing.assert_close(moved[0].weight.grad.cpu(), model[0].weight.grad)
        back = copy.deepcopy(moved).cpu()
        assert (len(list(back.parameters())), moved[0].weight.device) == (3, gpu)


class Operations(TorchDispatchMode):
    """Records the devices on which matrices are multiplied, and the bytes that are copied off the CPU."""

    def __init__(self):
        super().__init__()
        self.devices, self.bytes_sent = {}, 0

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        result, name = operation(*arguments, **(keywords or {})), operation.overloadpacket.__name__
        if name in ("convolution", "convolution_backward", "addmm", "linalg_qr", "_linalg_solve_ex"):
            self.devices.setdefault(name, set()).add(arguments[0].device)
        if name in ("_to_copy", "copy_") and arguments[name == "copy_"].is_cpu and not result.is_cpu:
            self.bytes_sent += result.nbytes
        return result


def masked(steps, spaces, seed, memory_size):
    """A fragment in which the choices that were taken are legal, and about half of the others."""
    made, actions = fragment(steps, spaces, seed, memory_size), spaces.actions
    masks = np.random.default_rng(seed).random((steps, actions.choices)) < 0.5
    np.put_along_axis(masks, actions.offsets + made.actions[:, : actions.branches].astype(int), True, axis=1)
    return dataclasses.replace(made, masks=masks if actions.choices else None)


@pytest.mark.parametrize("algo", ["algo=ppo", "algo=appo"])
@pytest.mark.parametrize(
    ("spaces", "memory"),
    [(CONTINUOUS, "none"), (NESTED, "lstm"), (DISCRETE, "attention")],
    ids=["continuous", "images-lstm", "attention"],
)
def test_updates_and_imitation_give_what_they_give_on_the_cpu(gpu, algo, spaces, memory):
    small = f"model.memory={memory}", "model.memory_size=4", "model.memory_steps=4", "train.vtrace_steps=4"
    metrics, replayed = [], []
    for device in (CPU, gpu):
        loop = Loop(spaces, algo, *small, "train.lr=0.01", "imitation.epochs=8", device=device)
        batch = [masked(steps, spaces, steps, loop.policy.memory_size) for steps in (1, 9, 14)]
        metrics.append(loop.train(batch, ImitationBatch(batch, warm_start_steps=16, weight=0.5)))
        loop.trainer.learner.module.replay.warm_up.zero_()
        replayed.append(loop.replay(batch, [batch], ImitationBatch(batch, warm_start_steps=0, weight=0.5)))
    assert loop.trainer.policy.device == str(gpu)
    assert replayed[1]["entropy"] == pytest.approx(replayed[0]["entropy"], rel=0.05)
    assert replayed[1]["grad_norm"] > 0
    for name in ("policy_loss", "vf_loss", "entropy", "imitation_loss", "update_kl"):
        assert metrics[1][name] == pytest.approx(metrics[0][name], rel=0.05, abs=1e-3)
    assert metrics[1]["fitted_kl"] < 0.5 * metrics[1]["update_kl"]


@pytest.mark.parametrize("factory", [None, models.pointer_and_critic], ids=["built-in", "custom"])
def test_embeddings_and_the_critics_own_fields_train_as_on_the_cpu(gpu, factory):
    loops = [
        Loop(PRIVILEGED, "model.critic_only=secret", device=each, factory=factory) for each in (CPU, gpu)
    ]
    on_cpu, on_gpu = (loop.train([fragment(64, PRIVILEGED)]) for loop in loops)
    for name in ("policy_loss", "vf_loss", "entropy", "update_kl"):
        assert on_gpu[name] == pytest.approx(on_cpu[name], rel=0.05, abs=1e-4)


def test_a_failed_update_is_undone(gpu):
    loop = Loop(DISCRETE, device=gpu)
    loop.train([fragment(32)])
    before = loop.trainer.state()
    with pytest.raises(DivergedError):
        loop.train([fragment(2, rewards=np.float32([1, np.nan]))])
    np.testing.assert_equal(loop.trainer.state(), before)
    loop.train([fragment(32)])


def test_a_lossless_stream_delivers_the_learners_own_bits(gpu):
    loop = Loop(DISCRETE, "stream.mode=lossless", device=gpu)
    loop.train([fragment(32)])
    weights = loop.trainer.learner.module.actor.weights()
    own = {name: each.detach().cpu().numpy() for name, each in weights.items()}
    np.testing.assert_equal(loop.receiver.shared.replica.floats(), own)


def test_the_encoder_and_its_detours_run_the_model_on_the_device(gpu):
    loop = Loop(PIXELS, "train.lr=0.003", device=gpu)
    old = loop.history.replica
    with Operations() as update:
        loop.train([fragment(32, PIXELS)])
    with Operations() as detouring:
        detour = loop.history.encode_detour(old, 1000)
    assert list(update.devices.values()) == 5 * [{gpu}]
    assert set().union(*detouring.devices.values()) == {gpu}
    applied = edits.apply(old, delta.decode(detour.data, old.specs))
    assert applied.checksum == detour.replica.checksum != old.checksum


def test_pixels_go_to_the_device_as_bytes(gpu):
    rollout = RolloutBatch([fragment(32, PIXELS)], PIXELS, gpu)
    slots = torch.arange(10).to(gpu)
    with Operations() as operations:
        rollout.observations(slots)
    assert operations.bytes_sent == 10 * 16 * 16


def test_observations_of_every_dtype_have_the_same_values_as_on_the_cpu(gpu):
    dtypes = "u1", "u1", "f8", "i1", "f2", "?", "i2", "u2", "i4", "u8", "f4", "u1"
    spaces = Spaces(Tuple([Box(0, 1, (3,), np.dtype(each)) for each in dtypes]), Discrete(2))
    steps, rng = fragment(8, spaces), np.random.default_rng(0)
    for name, dtype in zip(spaces.observations.fields, map(np.dtype, dtypes), strict=True):
        values = rng.normal(0, 1e3, (9, 3)) if dtype.kind == "f" else rng.integers(-(2**63), 2**63, (9, 3))
        steps.observations[name] = values.astype(dtype)
    for slots in ([4], [7, 0, 3]):
        found = RolloutBatch([steps], spaces, gpu).observations(torch.tensor(slots))
        expected = torch.from_numpy(spaces.observations.flatten(steps.observations[slots]))
        torch.testing.assert_close(found, expected.to(gpu), rtol=0, atol=0)


def test_a_custom_model_of_many_habits_trains(gpu):
    loop = Loop(DISCRETE, "algo=appo", "train.lr=0.003", device=gpu, factory=models.Habits)
    metrics = [loop.train([fragment(64, seed=seed)]) for seed in range(2)][-1]
    assert 0 < metrics["replica_kl"] < 0.5 * metrics["update_kl"]


@pytest.mark.parametrize("mistake", ["made in forward", "not a buffer", "made for the GPU"])
def test_a_custom_model_with_a_tensor_on_the_wrong_device_is_refused_at_the_start(gpu, mistake):
    constant = torch.ones(8)
    forward = {
        "made in forward": lambda _, x: x + torch.ones(8),
        "not a buffer": lambda _, x: x * constant,
        "made for the GPU": lambda _, x: x + torch.ones(8, device=gpu),
    }[mistake]
    with pytest.raises(ModelError, match=r"custom model failed.*device=observation\.device.*register_buffer"):
        Trainer(settings(), gpu, lambda *_: models.Doing(forward), DISCRETE)


def test_a_custom_model_may_move_itself_to_the_gpu(gpu):
    loop = Loop(DISCRETE, device=gpu, factory=lambda *_: nn.Linear(4, 8).to(gpu))
    loop.train([fragment(32)])
    assert loop.receiver.version == 1


def test_a_run_restarts_on_either_device_and_its_export_starts_another(gpu, join, tmp_path, monkeypatch):
    model = "model.custom=tests.support.models:partly_unused", "model.memory=lstm", "model.memory_size=4"

    def train_on(each_device, *assignments):
        version = 0
        for device in each_device:
            choice = devices.Choice(device, "the test chose it")
            monkeypatch.setattr(devices, "choose_device", lambda _, choice=choice: choice)
            small = "train.batch_size=10", "train.epochs=1"
            with Server(*model, *small, *assignments) as server, join(server) as client:
                assert server.policy()["version"] >= version  # A run that began anew would be at version 0.
                trains_further(client)
                policy = server.policy()
            assert (policy["device"], policy["error"]) == (str(device), None)
            version = policy["version"]

    train_on([gpu, gpu, CPU, gpu], f"data_dir={tmp_path / 'first'}", "algo=appo")
    (exported,) = tmp_path.rglob("latest.onnx")
    assert ExportedPolicy(exported).episode().act(np.zeros(4)) in DISCRETE.action
    train_on([gpu, gpu], f"data_dir={tmp_path / 'second'}", "algo=ppo", f"start_from={exported}")


def test_a_policy_is_rolled_back_forked_and_reset(gpu, join, monkeypatch):
    monkeypatch.setattr(devices, "choose_device", lambda _: devices.Choice(gpu, "the test chose it"))
    wider = Spaces(Tuple([DISCRETE.observation, Discrete(2000), Discrete(3)]), Discrete(4))
    with Server("train.batch_size=10", "train.epochs=1") as server, join(server) as client:
        trains_further(client)
        version = server.post("/api/policies/rollback?policy=default&confirm=default&to=1")["version"]
        np.testing.assert_equal(server.export(f"version={version}")[1], server.export("version=1")[1])
        server.post("/api/policies/fork?policy=default&name=fork")
        server.post("/api/policies/reset?policy=default&confirm=default")
        trains_further(join(server, wider, policy="fork"))
        assert [(x["device"], x["error"]) for x in map(server.policy, ("default", "fork"))] == [
            (str(gpu), None)
        ] * 2
