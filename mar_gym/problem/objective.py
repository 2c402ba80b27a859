"""The cost terms that are minimised besides the delay. With the defaults, a request's cost is its delay."""

from dataclasses import dataclass

from mar_gym.common.errors import InputError
from mar_gym.common.schema import NonNegativeFloat, PositiveFloat, PositiveInt, Schema, UnitInterval
from mar_gym.problem.delays import DelayModel
from mar_gym.problem.migration_matrix import MigrationMatrix

DEFAULT_DEADLINE_MS = 50.0


class Frame(Schema):
    """A video frame size that a device can upload, with its compute work factor, upload delay and accuracy."""

    pixels: PositiveInt
    """The frame resolution in pixels. It is only a label, and does not affect the cost."""
    work: PositiveFloat = 1.0
    """The multiplier of the request's `compute_mcycles` at this frame size."""
    upload_ms: NonNegativeFloat = 0.0
    accuracy: UnitInterval = 1.0


@dataclass(frozen=True)
class CostTerm:
    """A named cost in an arbitrary unit. If `model` is None, its values are in `Instance.explicit_tables`."""

    name: str
    weight: float  # The cost in ms per unit of the term.
    model: DelayModel | None = None


@dataclass(frozen=True)
class Objective:
    """The weights, frame sizes and named terms that define the cost of a request."""

    deadline_ms: float = DEFAULT_DEADLINE_MS  # The default for requests without a deadline.
    late_penalty_ms: float = 0.0
    accuracy_ms: float = 0.0
    frames: tuple[Frame, ...] = ()
    terms: tuple[CostTerm, ...] = ()
    migration_ms: float = 0.0
    migration_ms_per_mb: float = 0.0
    migration_matrix: MigrationMatrix | None = None  # replaces `migration_ms` plus the delay between two locations

    @property
    def is_delay_only(self) -> bool:
        """Whether `late_penalty_ms` is 0 and `frames` and `terms` are empty, so cost without migration equals delay."""
        return not (self.late_penalty_ms or self.frames or self.terms)

    def check_frame_rate(self, frame_rate_hz: float) -> None:
        """Raise `InputError` if `frame_rate_hz` is above 0 and `late_penalty_ms` or `frames` is set."""
        if frame_rate_hz and self.late_penalty_ms:
            raise InputError(
                f"late_penalty_ms must be 0 with frame_rate_hz={frame_rate_hz:g}, got {self.late_penalty_ms:g}: with "
                "queueing, a request's final delay is unknown at the time of its step"
            )
        if frame_rate_hz and self.frames:
            raise InputError(
                f"frames must be empty with frame_rate_hz={frame_rate_hz:g}, got {len(self.frames)} frame sizes: the "
                "load of a request would depend on its frame size"
            )

    def to_json_values(self) -> list[object]:
        """Return all fields as JSON values for a digest, except the models of the terms."""
        weights = [self.late_penalty_ms, self.accuracy_ms, self.migration_ms, self.migration_ms_per_mb]
        terms = [(term.name, float(term.weight)) for term in self.terms]
        frames, matrices = [frame.model_dump() for frame in self.frames], filter(None, [self.migration_matrix])
        return [float(self.deadline_ms), *map(float, weights), frames, terms, *matrices]
