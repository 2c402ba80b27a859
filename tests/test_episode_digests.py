"""Labels identify their episodes by seed, so every released preset must keep drawing the same episodes.

The expected digests were computed with release b625f68. Never regenerate them: add an entry for each new preset.
"""

import hashlib
import json
from pathlib import Path

import gymnasium
import pytest

import mar_gym

EXPECTED_DIGESTS = json.loads((Path(__file__).with_name("stored") / "episode-digests.json").read_text())
SPLITS = "train", "validation", "test"
TRAINING_NETWORKS = 18  # the first ones of a family; `networks-varied` has that many variants


def serialize_instance(instance, path):
    """Save `instance` to `path`, and return the parsed JSON with floats rounded to remove CPU-dependent digits."""
    mar_gym.save_instance(instance, path)
    return json.loads(path.read_text(), parse_float=lambda text: f"{float(text):.7g}")


def sample_network_sequence(world, split):
    """Return the EC router indices of the network in each of 20 episodes drawn from `split` of the family `world`."""
    envs = gymnasium.make_vec("mar_gym:MarPlacement-v0", 20, scenario=world, split=split)
    envs.reset(seed=0)
    return [network.ec_router.tolist() for network in envs.get_attr("network")]


def compute_episode_digest(preset, path):
    is_family = "family" in mar_gym.PRESETS[preset]
    world = mar_gym.make_world(preset, **({"family": {"networks": TRAINING_NETWORKS}} if is_family else {}))
    episodes, content = [(0, 0)] if is_family else [(0, 0), (1, 0), (7, 12345)], []
    for split in SPLITS:
        for member in world.members(split):
            content += [serialize_instance(member.instance(index, seed, split), path) for index, seed in episodes]
        if is_family:
            content.append(sample_network_sequence(world, split))
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


@pytest.mark.parametrize("preset", mar_gym.PRESETS)
def test_preset_episode_digest_matches_released_digest(preset, tmp_path):
    assert compute_episode_digest(preset, tmp_path / "instance.json") == EXPECTED_DIGESTS[preset]
