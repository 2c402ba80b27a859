"""Construction of `AgentError` messages with the episode, step and source line at which an agent failed."""

import traceback
from pathlib import Path

from mar_gym.agents.base import AgentError
from mar_gym.common.arrays import Array
from mar_gym.common.file_tracking import is_user_path
from mar_gym.simulator.errors import InvalidActionError
from mar_gym.simulator.observation_schema import describe_key_condition


def make_agent_error(error: BaseException, episodes: Array, step: int | None) -> AgentError:
    """Return an `AgentError` that describes `error`, the index range `episodes`, and `step` unless it is None."""
    location = f"episode {episodes[0]}" if len(episodes) == 1 else f"episodes {episodes[0]} to {episodes[-1]}"
    location += "" if step is None else f", step {step}"
    cause = error if isinstance(error, InvalidActionError | AgentError) else describe_exception(error)
    return AgentError(f"{location}: {cause}")


def describe_exception(error: BaseException) -> str:
    """Return the type and message of `error`, with the innermost line of user code in its traceback."""
    frames = traceback.extract_tb(error.__traceback__)
    user_frames = [
        frame for frame in frames if is_user_path(frame.filename) and not frame.filename.startswith("<frozen")
    ]
    location = f" ({Path(user_frames[-1].filename).name}, line {user_frames[-1].lineno})" if user_frames else ""
    if isinstance(error, KeyError) and error.args and (condition := describe_key_condition(error.args[0])):
        return f"KeyError: {error}{location}: the observation has this key only with {condition}"
    return f"{type(error).__name__}: {error}{location}"
