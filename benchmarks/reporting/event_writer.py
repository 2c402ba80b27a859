"""TensorBoard event files, written with the `tensorboard` package so that torch is not imported."""

import contextlib
import io
import math
import time
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from PIL import Image
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import DATA_CLASS_SCALAR, HistogramProto, Summary
from tensorboard.plugins.hparams import api_pb2, plugin_data_pb2
from tensorboard.plugins.hparams import metadata as hparams_metadata
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.plugins.scalar import metadata as scalar_metadata
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.event_file_writer import EventFileWriter

from mar_gym.benchmarks.reporting.figures import render_figure, resize_for_tensorboard
from mar_gym.benchmarks.reporting.tables import Table, escape_markdown
from mar_gym.common.arrays import Array

_MAX_HISTOGRAM_BINS = 60
_MAX_TABLE_WIDTH = 76  # characters
_STEP_DESCRIPTIONS = {
    "comparison": "The step is the number of episodes averaged. The last value equals the value in the table.",
    "during_episode": "The step is the index of the request in its episode, from 0.",
    "each_slot": "The step is the index of the slot, from 0.",
}
_TRAINING_STEP_DESCRIPTION = "The learner defines the step. For the built-in learners it is the epoch."


class EventWriter(contextlib.ExitStack):
    """Context manager that writes TensorBoard runs into `directory`, with one event file for each run.

    A running TensorBoard server keeps the data of every run name that it has loaded. If `replaced_directory`
    exists, the run names therefore get a new prefix: `take-2/greedy`, then `take-3/greedy`.
    """

    def __init__(self, directory: Path, replaced_directory: Path) -> None:
        super().__init__()
        if replaced_directory.exists():
            suffixes = (path.name.removeprefix("take-") for path in replaced_directory.glob("take-*"))
            last_version = max((int(suffix) for suffix in suffixes if suffix.isdecimal()), default=1)
            directory /= f"take-{last_version + 1}"
        self._directory = directory
        self._file_writers: dict[str, EventFileWriter] = {}

    def add_scalars(self, run: str, step: int, values_by_tag: Mapping[str, float]) -> None:
        """Write `values_by_tag` to `run` at `step`. Each tag gets a description that explains what its step counts."""
        summary = Summary()
        for tag, value in values_by_tag.items():
            description = _STEP_DESCRIPTIONS.get(tag.partition("/")[0], _TRAINING_STEP_DESCRIPTION)
            metadata = scalar_metadata.create_summary_metadata(tag, description)
            metadata.data_class = DATA_CLASS_SCALAR  # Without a data class, the server drops the description.
            summary.value.add(tag=tag, simple_value=value, metadata=metadata)
        self._write_summary(run, summary, step)

    def add_histogram(self, run: str, tag: str, values: Array, step: int) -> None:
        """Write a histogram of `values` to `run` under `tag` at `step`."""
        bin_counts, bin_edges = np.histogram(values, min(math.isqrt(len(values)), _MAX_HISTOGRAM_BINS))
        # The format stores only right edges, so an empty first bin supplies the leftmost edge.
        histogram = HistogramProto(
            min=values.min(), max=values.max(), num=len(values), bucket_limit=bin_edges, bucket=[0, *bin_counts]
        )
        self._write_summary(run, Summary(value=[{"tag": tag, "histo": histogram}]), step)

    def add_image(self, run: str, tag: str, image: Image.Image) -> None:
        """Write `image` to `run` under `tag`, as an RGB PNG."""
        png = io.BytesIO()
        image.convert("RGB").save(png, "png")
        encoded = Summary.Image(
            height=image.height, width=image.width, colorspace=3, encoded_image_string=png.getvalue()
        )
        self._write_summary(run, Summary(value=[{"tag": tag, "image": encoded}]))

    def add_figure(self, run: str, tag: str, figure: Figure) -> None:
        """Resize `figure` in place for TensorBoard, and write it to `run` under `tag`."""
        resize_for_tensorboard(figure)
        self.add_image(run, tag, Image.open(io.BytesIO(render_figure(figure, "png"))))

    def add_table(self, run: str, tag: str, table: Table) -> None:
        """Write `table` to `run` under `tag`, as Markdown, with its notes first.

        TensorBoard breaks the numbers of a table that is too wide, so a wide table is split into several.
        """
        blocks = (
            *map(escape_markdown, table.notes),
            *(part.to_markdown() for part in table.split_columns(_MAX_TABLE_WIDTH)),
        )
        self._write_summary(run, text_pb(f"{tag}/text_summary", ["\n\n".join(blocks)]))

    def add_hparams(self, run: str, hparams: Mapping[str, str], metrics: Mapping[str, float]) -> None:
        """Write the row of `run` in the HParams table, with the columns `hparams` and `metrics`."""
        experiment = api_pb2.Experiment(
            hparam_infos=[{"name": name, "type": api_pb2.DATA_TYPE_STRING} for name in hparams],
            metric_infos=[{"name": {"tag": tag}} for tag in metrics],
        )
        metadata = hparams_metadata.create_summary_metadata(plugin_data_pb2.HParamsPluginData(experiment=experiment))
        self._write_summary(run, Summary(value=[{"tag": hparams_metadata.EXPERIMENT_TAG, "metadata": metadata}]))
        self._write_summary(run, hparams_pb(hparams, trial_id=run))
        self._write_summary(run, Summary(value=[{"tag": tag, "simple_value": value} for tag, value in metrics.items()]))

    def _write_summary(self, run: str, summary: Summary, step: int = 0) -> None:
        if run not in self._file_writers:
            self._file_writers[run] = EventFileWriter(str(self._directory / run), max_queue_size=10_000, flush_secs=2)
            self.callback(self._file_writers[run].close)
        self._file_writers[run].add_event(Event(wall_time=time.time(), step=int(step), summary=summary))
