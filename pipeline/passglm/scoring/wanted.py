"""What a prediction is asked for."""

from dataclasses import dataclass

from passglm_workers.errors import InputError, suggestion

_CHOICES = {
    "unseen": ("error", "null", "reference"),
    "scale": ("response", "link"),
    "interval": ("mean", "observation"),
}


@dataclass(frozen=True)
class Wanted:
    level: float = 0.9
    scale: str = "response"
    interval: str = "mean"
    unseen: str = "error"

    def __post_init__(self) -> None:
        require_level(self.level)
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                raise InputError(f"{name} cannot be {value!r}. {suggestion(str(value), choices)}")
        if self.scale == "link" and self.interval == "observation":
            raise InputError("An observation has no link scale. Ask for one of the two.")


def require_level(level: float) -> None:
    if not (isinstance(level, float) and 0 < level < 1):
        raise InputError(f"level must lie between 0 and 1, such as 0.95, and not be {level!r}.")
