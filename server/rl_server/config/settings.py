"""Every setting, declared once with its type, default and help text. `loading.load` fills them in.

All classes here are frozen, so any thread may read them.
"""

import math
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from gymnasium import Space
from pydantic import (
    AfterValidator,
    BeforeValidator,
    ByteSize,
    Field,
    PlainValidator,
    PositiveInt,
)

from rl_server.config.lessons import Lessons
from rl_server.config.schedule import Schedule
from rl_server.config.section import Section
from rl_shared.protocol.link import DEFAULT_PORT, Link
from rl_shared.protocol.messages import DEFAULT_POLICY, MAX_LEAGUE
from rl_shared.protocol.rates import parse_rate
from rl_shared.spaces.images import SMALLEST_GREY_SIDE
from rl_shared.spaces.parse import parse_space


def _split_list(value: object) -> object:
    """Splits text such as `[64, 64]`, `64,64` or `64` into a list, because flags and variables are text."""
    return str(value).strip("[]() ").replace(",", " ").split() if isinstance(value, str | int) else value


def _split_names(value: object) -> object:
    """Splits text such as `["a", "b c"]` or `a,b c` at its commas."""
    if not isinstance(value, str | int):
        return value
    return [name for each in str(value).strip("[]() ").split(",") if (name := each.strip("\"' "))]


def _sorted_set(names: tuple[str, ...]) -> tuple[str, ...]:
    """A stored run compares its settings, and the order of names must not count as a change."""
    return tuple(sorted(set(names)))


def _lower(value: object) -> object:
    return value.lower() if isinstance(value, str) else value


def _ray_head_address(address: str) -> str:
    """Returns the address of a Ray cluster's head as `host:port`, with Ray's default port if it has none."""
    if not (match := re.fullmatch(r"([\w.-]+|\[[\da-fA-F:]+\])(?::(\d{1,5}))?", address)):
        raise ValueError("should be the host and port that `ray start --head` printed, such as 10.0.0.5:6379")
    if int(port := match[2] or 6379) > 65535:
        raise ValueError("should have a port of at most 65535")
    return f"{match[1]}:{port}"


def _importable(name: str) -> str:
    if not re.fullmatch(r"[\w.]+:[\w.]+", name) or name.partition(":")[0].endswith(".py"):
        raise ValueError("should name a module as Python imports it, and a function in it: my_code:make")
    return name


def _valid_link_address(address: str) -> str:
    Link.parse(address)
    return address


def _usable_image_size(side: int) -> int:
    if side and side < SMALLEST_GREY_SIDE:
        raise ValueError(f"should be at least {SMALLEST_GREY_SIDE}, or 0 for the game's own size")
    return side


def _on_or_off(value: object) -> object:
    """Accepts `true` and `false` as other spellings of `on` and `off`."""
    return {"true": "on", "false": "off"}.get(word := str(value).strip().lower(), word)


def _auto_or_off(value: object) -> object:
    return "auto" if (word := _on_or_off(value)) == "on" else word


def _parse_exponent(value: object) -> object:
    """Converts text such as `1e6` to a number, which pydantic then accepts as an integer if it is whole."""
    return float(value) if isinstance(value, str) and re.fullmatch(r"[\d.]+[eE]\+?\d+", value) else value


def _parse_none(value: object) -> object:
    return None if str(value).strip().lower() == "none" else value


Count = Annotated[int, BeforeValidator(_parse_exponent)]
Importable = Annotated[str, AfterValidator(_importable)]
Location = Annotated[Path, AfterValidator(Path.expanduser)]
LearningRate = Annotated[Schedule, PlainValidator(partial(Schedule.parse, max_value=1))]
Rate = Annotated[int, BeforeValidator(parse_rate)]
"""Bits per second."""
Cap = Annotated[Rate | None, BeforeValidator(_parse_none)]
WrittenSpace = Annotated[Space[Any], PlainValidator(parse_space)]
AnyCase = BeforeValidator(_lower)


class TrainSettings(Section):
    """The `train.*` settings: PPO's and APPO's hyperparameters, and when clients upload."""

    batch_size: int = Field(default=1536, ge=2, le=1 << 20)
    """Steps that start an update; up to twice as many may join. If unset, it grows to 16 for each agent."""
    minibatch_size: int = Field(default=256, ge=1)
    """Steps in one gradient step."""
    epochs: int = Field(default=8, ge=1, le=1000)
    """Passes over each batch. If unset, it is 2 in self-play."""
    lr: LearningRate = Schedule.parse(3e-4)
    """Adam's learning rate for the actor. It may be a schedule."""
    value_lr: LearningRate = Schedule.parse(3e-4)
    """Adam's learning rate for the critic. It may be a schedule."""
    gamma: float = Field(default=0.995, ge=0, le=1)
    """The discount."""
    gae_lambda: float = Field(default=0.97, ge=0, le=1)
    """How far advantages rely on rewards, and not on the critic. If unset, it is 0.7 in self-play."""
    vtrace_steps: int = Field(default=64, ge=1, le=1024)
    """APPO: the consecutive steps in a row of a minibatch, and so how far back a memory's gradients reach."""
    clip: float = Field(default=0.2, gt=0, le=1)
    """How far from 1 a probability ratio may move and still earn a gradient."""
    max_kl: float = Field(default=0.1, gt=0)
    """The most that one update may move the policy, as a mean KL. Past it, only the critic trains on."""
    entropy: Annotated[Schedule, PlainValidator(lambda value: Schedule.parse(value))] = Schedule.parse(0.01)
    """The weight of the entropy bonus. It may be a schedule. If unset, it is up to 0.2 in self-play."""
    normalise_returns: bool = True
    """Standardises the critic's targets, so that rewards of any scale work."""
    grad_clip: float = Field(default=0.5, gt=0)
    """The largest gradient norm, for actor and critic each."""
    max_lag: int = Field(default=1, ge=0, le=16)
    """How many versions old a fresh step may be. At 0, play during an update is late."""
    replay: Annotated[Literal["auto", "off"], BeforeValidator(_auto_or_off)] = "auto"
    """`auto` keeps all play, and learns from it in idle time. `off` uses a fresh step once, and no other."""
    fragment_steps: int = Field(default=256, ge=1, le=4096)
    """A client uploads when it has this many steps..."""
    fragment_s: float | None = Field(default=None, gt=0, le=3600)
    """...or when the oldest has waited this many seconds. Left out, 1, or 5 for a model with memory."""

    def in_self_play(self, *, branches: int, numbers: int) -> "TrainSettings":
        """Returns these settings with self-play's defaults, for an action of so many branches and numbers.

        Two sides that grow sure of themselves keep to a few lines of play, and learn nothing of the others.
        So they need far more entropy than one agent does, but a number's noise would grow without limit under
        it. The opponent's moves make returns noisy, so advantages rely more on the critic, and further passes
        would fit that noise.
        """
        defaults: dict[str, object] = {"epochs": 2, "gae_lambda": 0.7}
        if not numbers:
            defaults["entropy"] = Schedule.parse(0.2 / math.sqrt(branches))
        return self.model_copy(update={k: v for k, v in defaults.items() if k not in self.model_fields_set})


class ReplaySettings(Section):
    """The `replay.*` settings: how much play is stored, and how much is learned from it."""

    max_size: ByteSize = Field(default=ByteSize(2 * 10**9), ge=0)
    """The disk space for each policy's stored play, such as 500MB or 20GB. Past it, the oldest goes."""
    max_reuse: int = Field(default=96, ge=1, le=4096)
    """How many stored steps the learner may replay for each new one, if it has the time."""
    critic_lr: float = Field(default=5e-4, gt=0, le=1)
    """Adam's learning rate for the critic that learns from stored play."""


class ModelSettings(Section):
    """The `model.*` settings: the architecture of the actor and the critic."""

    hidden: Annotated[tuple[PositiveInt, ...], BeforeValidator(_split_list), Field(min_length=1)] = (256, 256)
    """The widths of the dense layers, of actor and critic each."""
    memory: Annotated[Literal["none", "lstm", "attention"], AnyCase] = "none"
    """What the model remembers within an episode: none, lstm or attention."""
    memory_size: int = Field(default=128, ge=1, le=4096)
    """The width of the LSTM, or of attention's tokens."""
    memory_steps: int = Field(default=32, ge=2, le=1024)
    """How many steps attention sees, and how far back PPO's gradients reach."""
    images: Annotated[Literal["auto", "channels_first", "channels_last", "none"], AnyCase] = "auto"
    """How to read images: auto, channels_first, channels_last, or none for no convolutions."""
    image_size: Annotated[int, AfterValidator(_usable_image_size)] | None = None
    """The longer side that new policies shrink images to, or 0 for none. If unset, 84, or 0 if `custom`."""
    pool_grids: bool | None = None
    """Pools the features of images of up to 256 cells. If unset, on with replay and no `action_mask`."""
    normalise: bool = True
    """Standardises observations by their running mean and deviation."""
    embeddings: bool = True
    """Gives each wide vocabulary of choices one embedding. Without it, every choice is one-hot."""
    critic_only: Annotated[tuple[str, ...], BeforeValidator(_split_names), AfterValidator(_sorted_set)] = ()
    """Fields of the observation that only the critic sees, such as `enemy.cards,deck`."""
    custom: Importable | None = None
    """`module:factory` for your own torch modules, in place of the built-in actor, critic or both."""
    has_first_image_layers: ClassVar[bool] = False


class FirstImageModelSettings(ModelSettings):
    """For stored weights whose convolutions have fixed strides, and whose other fields have no own layers."""

    has_first_image_layers: ClassVar[bool] = True


class ImitationSettings(Section):
    """The `imitation.*` settings: behaviour cloning from demonstrations."""

    epochs: int = Field(default=20, ge=0, le=1000)
    """Passes over the demonstrations in the warm start. 0 is no warm start."""
    lr: float = Field(default=1e-3, gt=0, le=1)
    """Adam's learning rate in the warm start."""
    weight: float = Field(default=0.2, ge=0)
    """The weight of the extra loss when a demonstration has just come. 0 is no extra loss."""
    fade_steps: Count = Field(default=100_000, ge=1)
    """Trained steps after the newest demonstration, over which that weight falls to 0."""
    max_size: ByteSize = Field(default=ByteSize(4 * 10**9), ge=0)
    """The disk space for each policy's demonstrations, such as 500MB or 20GB. Past it, no more are taken."""


class EvaluationSettings(Section):
    """The `evaluation.*` settings: how the best version is chosen."""

    episodes: int = Field(default=1, ge=1)
    """Evaluation episodes that a version needs before it can be kept as the best."""


class StopSettings(Section):
    """The `stop.*` settings: when a policy stops training."""

    steps: Count | None = Field(default=None, ge=0)
    """A policy stops training after this many steps..."""
    return_mean: float | None = None
    """...or when the mean return of 100 training episodes reaches this."""


class CheckpointSettings(Section):
    """The `checkpoint.*` settings: how often checkpoints are written, and how many are kept."""

    every_s: float = Field(default=60, gt=0, le=86_400)
    """Seconds between checkpoints. One is also written when the server stops."""
    keep: int = Field(default=3, ge=2, le=1000)
    """How many checkpoints of each policy stay on disk."""
    snapshots: int = Field(default=16, ge=2, le=1000)
    """How many versions from the whole run stay on disk, to roll back to, fork or export."""


class LeagueSettings(Section):
    """The `league.*` settings: which past versions a policy meets in self-play."""

    size: int = Field(default=16, ge=2, le=MAX_LEAGUE)
    """How many past versions are opponents. A large model gets fewer, so that they fit in 256 MB."""
    every: int = Field(default=10, ge=1)
    """Versions between two that join the league. The first few join sooner."""
    newest_share: float = Field(default=0.2, ge=0, le=1)
    """The share of opponents that are the newest version. Those are trained on too."""


class TlsSettings(Section):
    """The `tls.*` settings: whether the port uses TLS, and with which certificate."""

    mode: Annotated[Literal["auto", "on", "off"], BeforeValidator(_on_or_off)] = "auto"
    """auto, on or off. `auto` is on, unless the server listens on loopback with no certificate given."""
    certificate: Location | None = None
    """Your own PEM certificate chain. Left out, one is made and kept in the data folder."""
    key: Location | None = None
    """Its PEM key, unless the same file holds that."""


class StreamSettings(Section):
    """The `stream.*` settings: how weights are encoded for clients."""

    mode: Annotated[Literal["low_rank", "lossless"], AnyCase] = "low_rank"
    """`lossless` sends the learner's exact float32 weights, as a baseline to compare with."""
    kl_fraction: float = Field(default=0.18, gt=0, le=1)
    """The KL left between learner and replica, as a share of one update's KL. Less costs more bytes."""


class Settings(Section):
    """All of the server's settings: the top-level ones, and one field for each group."""

    host: str = Field(default="127.0.0.1", min_length=1)
    """The address to listen on. Use 0.0.0.0 to let other machines in, or `::` for both IPv6 and IPv4."""
    port: int = Field(default=DEFAULT_PORT, ge=0, le=65535)
    """The one port, for games and HTTP. 0 picks a free one."""
    token: str | None = Field(default=None, min_length=1, repr=False)
    """The admin's secret, for the API. It can play too. Left out, one is made and kept in the data folder."""
    address: Annotated[str, AfterValidator(_valid_link_address)] | None = None
    """Where join links point, such as `rl.example.org` or a proxy's `wss://` URL. Left out, this machine."""
    max_clients: int = Field(default=512, ge=1)
    """How many clients may be connected at once."""
    max_policies_per_player: int = Field(default=12, ge=0)
    """How many of the server's 16 policies one player's token may start. The admin's token is exempt."""
    data_dir: Location = Path("rl-data")
    """Where the server keeps its files."""
    algo: Annotated[Literal["ppo", "appo"], AnyCase] = "ppo"
    """The RLlib learner: ppo or appo."""
    device: Annotated[Literal["auto", "cpu", "cuda"], AnyCase] = "auto"
    """Where to train: auto, cpu or cuda."""
    learners: Annotated[int, AfterValidator(lambda count: count or 1)] = Field(default=1, ge=0, le=256)
    """How many processes share each update. 0 and 1 both mean one, which needs no Ray cluster."""
    ray_address: Annotated[str, AfterValidator(_ray_head_address)] | None = None
    """`host:port` of a Ray cluster's head, for the learners. Left out, several get a private Ray."""
    threads: int | None = Field(default=None, ge=1, le=1024)
    """CPU threads for each learner. Left out, half the cores, and at most 4."""
    max_upload: Cap = None
    """The cap on what the server sends to all clients together, such as 256kbit, or `none`."""
    max_upload_per_client: Cap = None
    """The cap on what the server sends to any one client."""
    seed: int | None = Field(default=None, ge=0, lt=1 << 31)
    """Fixes the first weights and the learner's randomness."""
    start_from: Location | None = None
    """An exported file, or an earlier data folder, whose weights new policies start from."""
    on_update: Importable | None = None
    """`module:function`, called after each update with the policy's name and status."""
    observation_space: WrittenSpace | None = None
    """What policies see, such as `Box(-1, 1, (4,), float32)`. Left out, a policy's first client says."""
    action_space: WrittenSpace | None = None
    """What policies may do, such as `Discrete(2)`. Left out, a policy's first client says."""
    curriculum: Lessons = ()
    """Lessons, each with parameters for the games and a goal at which the next begins."""
    tls: TlsSettings = TlsSettings()
    train: TrainSettings = TrainSettings()
    replay: ReplaySettings = ReplaySettings()
    model: ModelSettings = ModelSettings()
    stream: StreamSettings = StreamSettings()
    imitation: ImitationSettings = ImitationSettings()
    evaluation: EvaluationSettings = EvaluationSettings()
    stop: StopSettings = StopSettings()
    checkpoint: CheckpointSettings = CheckpointSettings()
    league: LeagueSettings = LeagueSettings()
    policies: dict[str, dict[str, Any]] = Field(default_factory=dict, exclude=True)
    """The validated values that each policy has of its own, by their dotted keys."""

    def for_policy(self, name: str, forked_from: Sequence[str] = ()) -> "Settings":
        """Returns the settings of one policy. A fork inherits from its origins, given oldest first."""
        inherited = (pair for origin in forked_from for pair in self.policies.get(origin, {}).items())
        values = {key: value for key, value in inherited if key not in _NOT_INHERITED}
        settings = self
        for key, value in (values | self.policies.get(name, {})).items():
            section, _, field = key.rpartition(".")
            update = {field: value}
            if section:
                update = {section: getattr(settings, section).model_copy(update=update)}
            settings = settings.model_copy(update=update)
        return settings

    def fixed_space(self, name: str, key: str) -> Space[Any] | None:
        """Returns the `observation_space` or `action_space` that this policy must have, if there is one.

        The general setting binds only the default policy. Others take it if their first client has none.
        """
        general = getattr(self, key) if name == DEFAULT_POLICY else None
        space: Space[Any] | None = self.policies.get(name, {}).get(key, general)
        return space


_NOT_INHERITED = "observation_space", "action_space", "start_from"
POLICY_KEYS = (
    *("algo", "seed", "on_update", "curriculum", *_NOT_INHERITED),
    *("train", "replay", "model", "stream", "imitation", "evaluation", "stop", "checkpoint", "league"),
)
"""The keys and groups that a policy may have of its own. The others concern the whole server."""
