"""The job function `run_training_job`, which trains one learner, and its cacheable `TrainingResult`."""

import shutil
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from mar_gym.agents.base import AgentError, AgentKind
from mar_gym.agents.checkpoints.checkpoint import Checkpoint
from mar_gym.agents.evaluation.episode_sets import EpisodeSet
from mar_gym.agents.evaluation.jobs import JobRunner
from mar_gym.agents.evaluation.rollout_jobs import RolloutJobs
from mar_gym.agents.spec import AgentSpec
from mar_gym.agents.training.progress import UNSAVED_AGENT_MESSAGE
from mar_gym.agents.training.train import TrainingConfig, train_agent
from mar_gym.common.arrays import Array
from mar_gym.common.atomic_output import write_file_atomically
from mar_gym.common.parallel import Pool
from mar_gym.scenarios.world import World
from mar_gym.simulator.record import Record

type Curve = list[tuple[int, dict[str, float]]]  # Each reported step with its metrics.


class InProcessEvaluation(NamedTuple):
    """The `kind` and the test `record` of an agent that cannot be serialized, computed inside its training job."""

    kind: AgentKind
    record: Record


@dataclass(frozen=True)
class TrainingResult:
    """The learning `curves`, the duration `training_s`, and the checkpoint or test results of `run_training_job`."""

    curves: dict[str, Curve]  # By agent name. The baselines have constant curves.
    training_s: float
    outcome: Checkpoint | InProcessEvaluation

    @classmethod
    def from_header_and_arrays(cls, header: Mapping[str, Any], arrays: Mapping[str, Array]) -> TrainingResult:
        """Restore the result from the `header` and `arrays` of `to_header_and_arrays`."""
        if "checkpoint" in header:
            return cls(header["curves"], header["training_s"], Checkpoint(header["checkpoint"], dict(arrays)))
        evaluation = InProcessEvaluation(header["kind"], Record.from_header_and_arrays(header, arrays))
        return cls(header["curves"], header["training_s"], evaluation)

    def to_header_and_arrays(self) -> tuple[dict[str, Any], dict[str, Array]]:
        """Return the JSON header and the arrays that the job cache stores."""
        header = {"curves": self.curves, "training_s": self.training_s}
        if isinstance(self.outcome, Checkpoint):
            return header | {"checkpoint": self.outcome.metadata}, self.outcome.arrays
        record_header, arrays = self.outcome.record.to_header_and_arrays()
        return header | record_header | {"kind": self.outcome.kind}, arrays


def run_training_job(
    spec: AgentSpec, world: World, config: TrainingConfig, episodes: EpisodeSet | None, resume_directory: Path | None
) -> TrainingResult:
    """Train the learner `spec` on `world` with `config`, on one core.

    If `episodes` is set, evaluate the agent on them instead of returning its checkpoint. If `resume_directory` is set,
    an interrupted training resumes from that directory, which is deleted when the training ends.
    """
    curves: dict[str, Curve] = {}
    pool, start_time = Pool(workers=1), time.perf_counter()
    elapsed_path = resume_directory and resume_directory / "elapsed-seconds.txt"
    if elapsed_path and elapsed_path.exists():
        start_time -= float(elapsed_path.read_text())

    def record_metrics(name: str, step: int, metrics: Mapping[str, float]) -> None:
        curves.setdefault(name, []).append((int(step), {tag: float(value) for tag, value in metrics.items()}))
        if elapsed_path and name == spec.name:
            write_file_atomically(elapsed_path, str(time.perf_counter() - start_time))

    checkpoint_path = resume_directory and resume_directory / "checkpoint.safetensors"
    trained_spec = train_agent(spec, world, config._replace(pool=pool, out=checkpoint_path), record_metrics)
    training_s = time.perf_counter() - start_time
    if resume_directory:
        shutil.rmtree(resume_directory)
    if episodes is None:
        if trained_spec.checkpoint is None:
            raise AgentError(f"{spec.name}: {UNSAVED_AGENT_MESSAGE}")
        return TrainingResult(curves, training_s, trained_spec.checkpoint)
    jobs = RolloutJobs.from_spec(trained_spec, episodes, timed=True, with_outage_cost=True)
    return TrainingResult(
        curves, training_s, InProcessEvaluation(jobs.kind, jobs.run_rollouts(JobRunner(pool), "Evaluating"))
    )
