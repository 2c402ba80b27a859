"""The training loop of the neural learners: epochs, validation, model selection and resuming."""

import contextlib
import logging
import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from mar_gym.agents.base import Context, Run
from mar_gym.agents.checkpoints.checkpoint import Checkpoint
from mar_gym.agents.checkpoints.migrations import compute_legacy_resume_key
from mar_gym.agents.checkpoints.policy import CheckpointPolicy
from mar_gym.agents.checkpoints.resume_file import get_resume_path, read_resume_file, serialize_resume_file
from mar_gym.agents.common.config import VALIDATION_GAP_TAG
from mar_gym.agents.common.networks import export_weights, load_weights, use_single_thread
from mar_gym.common.arrays import Array
from mar_gym.common.atomic_output import move_to_backup, replace_output, write_file_atomically
from mar_gym.common.parallel import make_progress_bar
from mar_gym.common.serialization import compute_digest

log = logging.getLogger(__name__)


@contextlib.contextmanager
def configure_torch(run: Run) -> Iterator[torch.device]:
    """Make torch single-threaded and seeded with `run.seed` within the `with` block, and yield `run.device`."""
    with use_single_thread(), torch.random.fork_rng(devices=[]):
        _seed_epoch_rngs(run, 0)
        yield torch.device(run.device)


def anneal_learning_rate(optimizer: Optimizer, initial_rate: float, progress: float) -> None:
    """Set the learning rate of `optimizer` by cosine annealing: `initial_rate` at `progress` 0, and 0 at 1."""
    for group in optimizer.param_groups:
        group["lr"] = initial_rate * (1 + math.cos(math.pi * progress)) / 2


def apply_gradient_step(optimizer: Optimizer, loss: torch.Tensor) -> float:
    """Take one step of `optimizer` with the gradient norm clipped to 1, and return the value of `loss`."""
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0)
    optimizer.step()
    return loss.item()


class TrainingLoop[Agent: CheckpointPolicy]:
    """Validates each epoch, saves the best checkpoint to `run.out`, and resumes an interrupted training.

    A learner iterates over `iter_epochs`, ends each epoch with `finish_epoch`, and returns `finish_training()`. It must
    keep no state between epochs other than its modules and `optimizer`, so that resuming does not change the result.

    Args:
        context: The network and the samplers to train on.
        run: The seed, the output path and the callbacks of the training run.
        policy_class: Builds the agent from a checkpoint.
        template: The metadata of every checkpoint, and the arrays that it stores in addition to the weights.
        model: The module whose weights the checkpoints store.
        optimizer: The optimizer, whose state the resume file stores.
        trained_module: The module that the resume file stores, if it contains more than `model`, such as a critic.
        keep_last: Whether to select the last epoch instead of the one with the minimum validation gap.
    """

    def __init__(
        self,
        context: Context,
        run: Run,
        policy_class: Callable[[Checkpoint], Agent],
        template: Checkpoint,
        model: nn.Module,
        optimizer: Optimizer,
        trained_module: nn.Module | None = None,
        keep_last: bool = False,
    ) -> None:
        self.history: list[dict[str, float]] = []  # The metrics of each finished epoch.
        self._run, self._policy_class, self._template, self._keep_last = run, policy_class, template, keep_last
        self._model, self._optimizer, self._trained_module = model, optimizer, trained_module or model
        self._best_arrays: dict[str, Array] = {}
        self._saved_checkpoint_bytes: bytes | None = None
        self._gap_tags = {name: f"{VALIDATION_GAP_TAG}:{name}" for name in run.variants}
        self._gap_tags[template.name] = VALIDATION_GAP_TAG

        metadata, labels_digest = template.metadata, run.labels(None).fingerprint if run.has_labels else ""
        sampler_digests = [sampler.fingerprint for sampler in context.samplers]
        self._key = compute_digest(template.name, metadata["settings"], run.seed, sampler_digests, labels_digest)
        if run.out and get_resume_path(run.out).exists():
            self._resume_training(get_resume_path(run.out), context, labels_digest)

    def iter_epochs(self, epoch_count: int, patience: float = math.inf) -> Iterator[tuple[int, np.random.Generator]]:
        """Yield the index and the random generator of each remaining epoch.

        Stop at `epoch_count` epochs, or `patience` epochs after the best one.
        """
        with make_progress_bar(f"Training {self._template.name}", epoch_count, len(self.history)) as progress_bar:
            while len(self.history) < min(epoch_count, self._best_epoch_number + patience):
                yield len(self.history), _seed_epoch_rngs(self._run, len(self.history) + 1)
                best_gap_ms = self.history[self._best_epoch_number - 1][VALIDATION_GAP_TAG]
                progress_bar.set_postfix_str(f"best gap {best_gap_ms:.3f} ms", refresh=False)
                progress_bar.update()

    def finish_epoch(self, metrics: Mapping[str, float]) -> None:
        """Validate the model, save the progress, and report `metrics` with the validation gaps."""
        run = self._run
        checkpoint = Checkpoint(self._template.metadata, export_weights(self._model) | self._template.arrays)
        agents = {tag: self._policy_class(checkpoint.to_variant(name)) for name, tag in self._gap_tags.items()}
        self.history.append({**metrics, **{tag: run.validate(agent) for tag, agent in agents.items()}})
        if self._best_epoch_number == len(self.history):
            self._best_arrays = checkpoint.arrays
        if run.out:
            if len(self.history) == 1:
                move_to_backup([run.out, get_resume_path(run.out)])  # These files belong to another training.
            self._write_resume_file(get_resume_path(run.out))
            self._save_best_checkpoint(run.out)
        run.report(len(self.history), self.history[-1])

    def finish_training(self) -> Agent:
        """Delete the resume file, and return the agent of the best epoch."""
        if self._run.out:
            self._save_best_checkpoint(self._run.out)
            get_resume_path(self._run.out).unlink(missing_ok=True)
        return self._policy_class(self._create_best_checkpoint())

    @property
    def _best_epoch_number(self) -> int:
        """The 1-based epoch with the minimum validation gap (the last if `keep_last`), or 0 if `history` is empty."""
        if self._keep_last or not self.history:
            return len(self.history)
        return 1 + int(np.argmin([metrics[VALIDATION_GAP_TAG] for metrics in self.history]))

    def _create_best_checkpoint(self) -> Checkpoint:
        name, metrics = self._template.name, self.history[self._best_epoch_number - 1]
        gaps_ms = {variant: metrics.get(tag) for variant, tag in self._gap_tags.items()}
        results = {"epoch": self._best_epoch_number, "validation_gap_ms": gaps_ms[name], "validation_gaps_ms": gaps_ms}
        checkpoint = Checkpoint(self._template.metadata | results, self._best_arrays, str(self._run.out or name))
        return checkpoint.to_variant(self._run.variants[0]) if self._run.variants else checkpoint

    def _save_best_checkpoint(self, path: Path) -> None:
        content = self._create_best_checkpoint().to_bytes(path.parent)
        replace_output(path, content, self._saved_checkpoint_bytes)
        self._saved_checkpoint_bytes = content

    def _write_resume_file(self, path: Path) -> None:
        groups = {"best": self._best_arrays, "latest": export_weights(self._trained_module)}
        for index, moments in self._optimizer.state_dict()["state"].items():
            groups[f"adam{index}"] = {name: tensor.cpu().numpy() for name, tensor in moments.items()}
        write_file_atomically(path, serialize_resume_file({"key": self._key, "history": self.history}, groups))

    def _resume_training(self, path: Path, context: Context, labels_digest: str) -> None:
        """Restore the training state from the resume file `path`, unless its key is that of another training run."""
        header, groups = read_resume_file(path)
        key, metadata = header["key"], self._template.metadata
        if key != self._key and key != compute_legacy_resume_key(metadata, context.samplers, labels_digest):
            log.warning("%s belongs to a training with other settings; starting from epoch 1", path)
            return
        self.history, self._best_arrays = header["history"], groups.pop("best")
        load_weights(self._trained_module, groups.pop("latest"))
        optimizer_state = {
            int(group.removeprefix("adam")): {name: torch.tensor(array) for name, array in moments.items()}
            for group, moments in groups.items()
        }
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": optimizer_state})
        self._saved_checkpoint_bytes = self._create_best_checkpoint().to_bytes(path.parent)
        log.info("resuming after epoch %d", len(self.history))
        for epoch, metrics in enumerate(self.history, 1):
            self._run.report(epoch, metrics)


def _seed_epoch_rngs(run: Run, epoch: int) -> np.random.Generator:
    """Seed torch and return a NumPy generator, from a hash of `run.seed` and `epoch` that separates adjacent seeds."""
    rng = np.random.default_rng([run.seed, epoch])
    # `torch.manual_seed` also seeds a GPU that is not initialized, and whose state `train` thus cannot restore.
    seed_torch = torch.default_generator.manual_seed if run.device == "cpu" else torch.manual_seed
    seed_torch(int(rng.integers(2**63)))
    return rng
