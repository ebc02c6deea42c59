"""``export``: a saved buffer as a Minari dataset."""

from __future__ import annotations

from sb3_per._cli.opening import opened
from sb3_per._cli.zoo.env_spec import env_of_run
from sb3_per._datasets.to_minari import write_dataset


def export(file: str, dataset_id: str, stream: str | None, env_id: str | None) -> None:
    """Write the dataset, and say where it is. Without ``env_id``, it records the env of the buffer's run."""
    with opened(file) as buffer:
        env = env_id or env_of_run(buffer.path)
        dataset = write_dataset(buffer.store, dataset_id, stream, env, {})
    print(f"Wrote {dataset.total_steps:,} steps in {dataset.total_episodes:,} episodes to {dataset.storage.data_path}")
