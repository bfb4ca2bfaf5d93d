"""The commands that launch-safe can be put in front of. The wrappers import this: keep it light."""

from dataclasses import dataclass

from launch_safe.util.paths import is_script

LAUNCHERS = ("torchrun", "deepspeed")
# Commands that start a launcher, and the package of each.
FRONT_ENDS = {
    "trl": "trl",
    "axolotl": "axolotl",
    "llamafactory-cli": "llamafactory",
    "lmf": "llamafactory",
}
NAMES = (*LAUNCHERS, *FRONT_ENDS)


def is_named(word: str) -> bool:
    """Return whether the word names one. A script of that name wins; a plain folder does not."""
    return word in NAMES and not is_script(word)


@dataclass(frozen=True)
class FrontEndLaunch:
    """What a front end would have started."""

    launcher: str  # `torchrun`, `accelerate`, or `python` for one plain process
    words: list[str]  # the launcher's flags, the script and its arguments
    variables: dict[str, str]  # those that it has set
    one_per_gpu: bool = False  # the user has given no count of ranks
