"""A stock model's file holds no statistics, so the buffer sees to it that they are not lost."""

import pytest
from models import build
from stable_baselines3 import TD3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_per import SumTreeReplayBuffer, learn_offline


@pytest.mark.parametrize("n_envs", [1, 3])
@pytest.mark.parametrize("resets", [True, False])
def test_what_was_learned_offline_does_not_go_on_under_a_new_normalizer(n_envs, resets, tmp_path):
    def envs():
        return make_vec_env("Pendulum-v1", n_envs)

    model = build(VecNormalize(envs()), TD3, replay_buffer_class=SumTreeReplayBuffer, batch_size=8)
    model.replay_buffer.add_from(build("Pendulum-v1", TD3).learn(20).replay_buffer)
    learn_offline(model, 30).get_vec_normalize_env().save(tmp_path / "statistics")
    model.set_env(VecNormalize(envs()))
    with pytest.raises(ValueError, match=r"VecNormalize\.load"):
        model.learn(6, reset_num_timesteps=resets)
    assert model._n_updates == 30
    model.set_env(VecNormalize.load(tmp_path / "statistics", envs()))
    assert model.learn(30, reset_num_timesteps=resets)._n_updates > 30
