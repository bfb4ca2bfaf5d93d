"""What upstream's file names say about a file. Paths are relative to the checkpoint, with `/`."""

from __future__ import annotations

import re
from collections.abc import Collection

TRAINER, STATE = "trainer", "state"  # the kinds of checkpoint: Trainer's, and `save_state`'s
FOLDER = {TRAINER: re.compile(r"checkpoint-([0-9]+)"), STATE: re.compile(r"checkpoint_([0-9]+)")}
JIT_SENTINEL = "checkpoint-is-incomplete.txt"

_RNG = re.compile(r"rng_state(?:_([0-9]+))?\.pth|random_states_([0-9]+)\.pkl")
_ZERO = re.compile(
    r"[^/]+/(?:bf16_)?zero_pp_rank_([0-9]+)_?mp_rank_([0-9]+)_?(optim|model)_states\.pt"
)
_FSDP_LOCAL = re.compile(r"(?:pytorch_model_fsdp|optimizer)[_0-9]*_rank([0-9]+)\.bin")
_FSDP_SHARD = re.compile(r"[^/]+/__([0-9]+)_[0-9]+\.distcp")
WEIGHT_SHARD = re.compile(r"(?:pytorch_)?model-[0-9]{5}-of-[0-9]{5}\.(?:safetensors|bin)")
_WEIGHTS = re.compile(
    r"(?:pytorch_)?model(?:_fsdp)?(?:_[0-9]+)?\.(?:safetensors|bin)(?:\.index\.json)?"
    r"|(?:[^/]+/)?adapter_model\.(?:safetensors|bin)"
    r"|[^/]+/[^/]*model_states\.pt|pytorch_model_fsdp[^/]*(?:/\.metadata)?"
)
_OPTIMIZER = re.compile(r"optimizer[^/]*(?:\.pt|\.bin|/\.metadata)")
_OFFLOADED = re.compile(r"[^/]+/offloaded_tensors/rank([0-9]+)/.+")
_OPTIONAL = re.compile(r"optimizer(?:\.pt|\.bin)|scheduler\.pt|scaler\.pt")
_OTHER = re.compile(
    r"trainer_state\.json|(?:adapter_)?config\.json|latest|[^/]+/[^/]*optim_states\.pt"
    r"|(?:scheduler|sampler|scaler|dl_state_dict)[_0-9]*\.(?:pt|bin)|custom_checkpoint_[0-9]+\.pkl"
)


def step_of(folder_name: str, kind: str) -> int | None:
    match = FOLDER[kind].fullmatch(folder_name)
    return int(match[1]) if match else None


def is_weights(name: str) -> bool:
    return bool(_WEIGHTS.fullmatch(name))


def is_optimizer(name: str) -> bool:
    return bool(_OPTIMIZER.fullmatch(name))


def is_rng(name: str) -> bool:
    return bool(_RNG.fullmatch(name))


def is_zero_shard(name: str) -> bool:
    return bool(_ZERO.fullmatch(name))


def is_optional(name: str) -> bool:
    """Trainer resumes without it, in silence. People delete these on purpose."""
    return bool(_OPTIONAL.fullmatch(name) or _RNG.fullmatch(name))


def is_essential(name: str) -> bool:
    """A resume reads it."""
    patterns = (_WEIGHTS, WEIGHT_SHARD, _OPTIMIZER, _RNG, _ZERO, _FSDP_SHARD, _OFFLOADED, _OTHER)
    return any(pattern.fullmatch(name) for pattern in patterns)


def rank_of(name: str) -> int | None:
    """The rank that the name carries."""
    for pattern in (_RNG, _ZERO, _FSDP_LOCAL, _FSDP_SHARD):
        if match := pattern.fullmatch(name):
            return next((int(number) for number in match.groups()[:2] if number), 0)
    return None


def writers(files: Collection[str]) -> dict[str, int | None]:
    """Each file's rank. With a split model, a ZeRO shard's number is no rank of the job."""
    is_split = any(int(match[2]) for name in files if (match := _ZERO.fullmatch(name)))
    return {name: None if is_split and is_zero_shard(name) else rank_of(name) for name in files}


def zero_partitions(files: Collection[str]) -> int | None:
    """Over how many ranks ZeRO split the optimizer. None without ZeRO, or with a split model."""
    shards = [match for name in files if (match := _ZERO.fullmatch(name))]
    if not shards or any(int(match[2]) for match in shards):
        return None
    return 1 + max(int(match[1]) for match in shards)


def fsdp_partitions(files: Collection[str]) -> int | None:
    """The same for FSDP's one-file-per-rank format, which cannot be resharded."""
    ranks = [int(match[1]) for name in files if (match := _FSDP_LOCAL.fullmatch(name))]
    return 1 + max(ranks) if ranks else None


def offloading_ranks(files: Collection[str]) -> int:
    """How many ranks' folders of NVMe offload files there are."""
    return len({match[1] for name in files if (match := _OFFLOADED.fullmatch(name))})


def sole_readers(files: Collection[str], ranks: int) -> dict[str, int]:
    """The large files that one rank alone reads at a resume. All others are needed everywhere."""
    if zero_partitions(files) != ranks:
        return {}
    return {name: int(match[1]) for name in files if (match := _ZERO.fullmatch(name))}
