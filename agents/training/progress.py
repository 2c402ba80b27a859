"""The progress of a user's learner: its best validated agent, and the state from which it resumes."""

import contextlib
import functools
import logging
import math
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from mar_gym.agents.base import AgentError, Context
from mar_gym.agents.checkpoints.checkpoint import Checkpoint
from mar_gym.agents.checkpoints.file_references import tag_absolute_paths
from mar_gym.agents.checkpoints.metadata import describe_training_data
from mar_gym.agents.checkpoints.resume_file import get_resume_path, read_resume_file, serialize_resume_file
from mar_gym.agents.checkpoints.user_checkpoint import (
    SavedFiles,
    collect_saved_files,
    extract_saved_files,
    hash_saved_files,
    write_saved_files,
)
from mar_gym.agents.common.config import VALIDATION_GAP_TAG
from mar_gym.agents.evaluation.errors import describe_exception
from mar_gym.agents.spec import AgentSpec
from mar_gym.agents.training.validation import Validator
from mar_gym.common.atomic_output import move_to_backup, replace_output, write_file_atomically
from mar_gym.common.file_tracking import TEMPORARY_PREFIX, are_files_unchanged, record_path_access
from mar_gym.common.seeding import fork_global_rngs
from mar_gym.solvers.problem import SolverBugError

log = logging.getLogger(__name__)

UNSAVED_AGENT_MESSAGE = (
    "the agent that load() restores is worse than the one that train() returned: "
    "store the trained values in the learner, so that save() writes them"
)
_SAVED_AGENT_EPISODES, _COST_TOLERANCE = 4, 1e-3  # The tolerance is relative.


class _Snapshot(NamedTuple):
    """The `files` that the learner's `save` wrote, and their validation gap, or None if it is not measured."""

    files: SavedFiles
    gap_ms: float | None


class LearnerProgress:
    """Keeps the best agent of a user's learner that has `save` and `load`, and stores the state of `run.save_state`.

    Args:
        learner: The object that is trained.
        spec: The spec from which `learner` was constructed.
        context: The context of the training.
        validator: Computes the validation gaps.
        seed: The training seed.
        out: The path of the checkpoint. If it is None, the best agent is kept in memory, and nothing resumes.
    """

    def __init__(
        self, learner: Any, spec: AgentSpec, context: Context, validator: Validator, seed: int, out: Path | None
    ) -> None:
        self.resume_directory: Path | None = None
        self.reports: list[tuple[int, dict[str, float]]] = []  # The arguments of each call of `run.report`.
        self._learner, self._spec, self._context = learner, spec, context
        self._validator, self._seed, self._out = validator, seed, out
        self._best: _Snapshot | None = None
        self._state: SavedFiles | None = None
        self._state_report_count = 0
        self._resume_key = ""
        self._written_paths: set[Path] = set()
        self._has_warned = False

    def resume_training(self, key: str) -> None:
        """Restore the progress from the resume file, if it exists and has the digest `key` of the training's inputs."""
        self._resume_key = key
        if not (self._out and (path := get_resume_path(self._out)).exists()):
            return
        header, groups = read_resume_file(path)
        if header["key"] != key or not are_files_unchanged(header["reads"]):
            log.warning(
                "%s belongs to a training with other settings, code or files; starting from the beginning", path
            )
            return
        with self._spec.enter_code_context():
            for read_path in header["reads"]:  # The result depends on these files, even if they are not read again.
                record_path_access(read_path)
        self.reports = [(step, metrics) for step, metrics in header["reports"]]
        self._state, self._state_report_count = groups["state"], len(self.reports)
        self.resume_directory = extract_saved_files(groups["state"], path)
        self._written_paths.add(path)
        if header["best_gap_ms"] is not None:
            self._best = _Snapshot(groups["best"], header["best_gap_ms"])
            replace_output(self._out, self._create_checkpoint(self._best).to_bytes(self._out.parent))
            self._written_paths.add(self._out)
        log.info("resuming from %s", path)

    def observe_validation(self, agent: object, gap_ms: float) -> None:
        """Save the learner if `gap_ms`, the validation gap of `agent`, is the minimum so far."""
        if isinstance(agent, str) or gap_ms > self._best_gap_ms:
            return
        try:
            with fork_global_rngs(self._seed):  # Saving must not change the random numbers of the training.
                files = collect_saved_files(self._learner.save)
                # `save` need not describe an agent other than the learner, so the saved agent's gap is measured.
                if agent is not self._learner or self._best is None:
                    with self._load_saved_agent(files) as saved_agent:
                        gap_ms = gap_ms if agent is self._learner else self._validator.compute_gap(saved_agent)
        except Exception as error:  # `save` may require the end of the training.
            if not self._has_warned:
                log.warning("%s cannot be saved at run.validate: %s", self._spec.name, describe_exception(error))
            self._has_warned = True
            return
        if gap_ms <= self._best_gap_ms:
            self._best = _Snapshot(files, gap_ms)
            self._write_resume_file()
            self._write_checkpoint(self._create_checkpoint(self._best))

    def save_state(self, save: Callable[[Path], object]) -> None:
        """Store the files that `save` writes to a directory in the resume file. Without `out`, do nothing."""
        if self._out:
            self._state, self._state_report_count = collect_saved_files(save), len(self.reports)
            self._write_resume_file()

    def finish_training(self, agent: object) -> tuple[object, Checkpoint | None]:
        """Select the better of the best validated agent and `agent`, the result of `train`, and write it to `out`.

        Return the selected agent, and its checkpoint if the learner has a `source`.
        """
        if not (self._spec.source or self._best):
            return agent, None
        with wrap_user_errors(self._spec, "saving"):
            files = self._save_returned_agent(agent)
        if files is None:
            message = f"{self._spec.name}: {UNSAVED_AGENT_MESSAGE}"
            if self._out:
                raise AgentError(message)
            log.warning(message)
            return agent, None
        selected = _Snapshot(files, None)
        if self._best and hash_saved_files(selected.files) == hash_saved_files(self._best.files):
            selected = self._best
        elif self._best:
            with wrap_user_errors(self._spec, "validating"):
                gap_ms = self._validator.compute_gap(agent)
            selected = _Snapshot(selected.files, gap_ms)
            if gap_ms > self._best_gap_ms:
                log.info("keeping an earlier agent: its gap is %.3f ms, the last %.3f ms", self._best_gap_ms, gap_ms)
                selected, directory = self._best, extract_saved_files(self._best.files, self._spec.name)
                agent = self._spec.load_saved_agent(directory, self._seed).agent
        if not self._spec.source:
            return agent, None
        checkpoint = self._create_checkpoint(selected)
        steps = [step for step, metrics in self.reports if metrics.get(VALIDATION_GAP_TAG, math.nan) == selected.gap_ms]
        checkpoint.metadata.update({"epoch": int(steps[-1])} if steps else {})
        self._write_checkpoint(checkpoint)
        if self._out:
            get_resume_path(self._out).unlink(missing_ok=True)
        return agent, checkpoint

    def _save_returned_agent(self, agent: Any) -> SavedFiles | None:
        """Return files from which the learner loads an agent as good as `agent`, or None if `save` writes none."""
        if self._has_learners_save_method(agent):
            return collect_saved_files(agent.save)
        files, max_cost_ms = collect_saved_files(self._learner.save), self._compute_mean_cost_ms(agent)
        with self._load_saved_agent(files) as saved_agent:
            return files if self._compute_mean_cost_ms(saved_agent) <= max_cost_ms * (1 + _COST_TOLERANCE) else None

    def _has_learners_save_method(self, agent: object) -> bool:
        """Return whether `agent` is the learner, a copy of it, or an object of a class whose `save` it inherits."""
        method = getattr(type(agent), "save", None)
        return agent is self._learner or (method is not None and method is getattr(type(self._learner), "save", None))

    def _compute_mean_cost_ms(self, agent: object) -> float:
        return float(self._validator.record_episodes(agent, _SAVED_AGENT_EPISODES).cost_ms.mean())

    @contextlib.contextmanager
    def _load_saved_agent(self, files: SavedFiles) -> Iterator[object]:
        with tempfile.TemporaryDirectory(prefix=TEMPORARY_PREFIX) as directory:
            write_saved_files(files, Path(directory), self._spec.name)
            yield self._spec.load_saved_agent(Path(directory), self._seed).agent

    @property
    def _best_gap_ms(self) -> float:
        return self._best.gap_ms if self._best and self._best.gap_ms is not None else math.inf

    @functools.cached_property
    def _metadata(self) -> dict[str, Any]:
        spec, context = self._spec, self._context
        metadata = {
            "agent": spec.name,
            "source": spec.source,
            "code": spec.code_digest,
            "arguments": tag_absolute_paths(dict(spec.arguments)),
            "seed": self._seed,
            "request_types": spec.list_training_request_types(context),
        }
        return metadata | describe_training_data(context) | dict(context.checkpoint_metadata)

    def _create_checkpoint(self, snapshot: _Snapshot) -> Checkpoint:
        return Checkpoint(self._metadata | {"validation_gap_ms": snapshot.gap_ms}, dict(snapshot.files))

    def _write_checkpoint(self, checkpoint: Checkpoint) -> None:
        if self._out:
            self._write_file(self._out, checkpoint.to_bytes(self._out.parent))

    def _write_resume_file(self) -> None:
        if not self._out or self._state is None:
            return
        reports = self.reports[: self._state_report_count]
        header = {
            "key": self._resume_key,
            "reads": self._spec.code.accessed_files if self._spec.code else {},
            "reports": [
                (int(step), {tag: float(value) for tag, value in metrics.items()}) for step, metrics in reports
            ],
            "best_gap_ms": self._best and self._best.gap_ms,
        }
        groups = {"state": self._state, "best": self._best.files if self._best else {}}
        self._write_file(get_resume_path(self._out), serialize_resume_file(header, groups))

    def _write_file(self, path: Path, content: bytes) -> None:
        """Write `content` to `path`, after a backup of the files of another training.

        `replace_output` would read `path`, which would then count as an input of the user's code.
        """
        assert self._out is not None
        move_to_backup({self._out, get_resume_path(self._out)} - self._written_paths)
        write_file_atomically(path, content)
        self._written_paths.add(path)


@contextlib.contextmanager
def wrap_user_errors(spec: AgentSpec, activity: str) -> Iterator[None]:
    """Activate the code of `spec`, and convert its exceptions to an `AgentError` that names `activity`."""
    try:
        with spec.enter_code_context():
            yield
    except (Exception, SystemExit) as error:
        if spec.builtin_kind or isinstance(error, SolverBugError):  # These are bugs in mar-gym.
            raise
        raise AgentError(f"{activity} {spec.name}: {describe_exception(error)}") from error


@contextlib.contextmanager
def log_saved_progress_on_error(out: Path, is_resumed: bool) -> Iterator[None]:
    """If the `with` block is interrupted or raises, log what it wrote to the checkpoint `out` and its resume file.

    If `is_resumed`, the existing files belong to this training.
    """
    paths = out, get_resume_path(out)
    initial_versions = [None if is_resumed else _get_file_version(path) for path in paths]
    try:
        yield
    except BaseException as error:
        is_saved, can_resume = (
            _get_file_version(path) not in (None, version)
            for path, version in zip(paths, initial_versions, strict=True)
        )
        sentences = [f"{out} has the best agent so far."] if is_saved else []
        if can_resume:
            sentences.append(f"The same command, with unchanged code, resumes from {paths[1]}.")
        elif is_saved:
            sentences.append("A rerun starts from the beginning, because the learner has not called run.save_state.")
        if sentences or isinstance(error, KeyboardInterrupt):
            log.warning("Training stopped. %s", " ".join(sentences) or "This run has saved nothing.")
        raise


def _get_file_version(path: Path) -> tuple[int, int] | None:
    return (path.stat().st_ino, path.stat().st_mtime_ns) if path.exists() else None
