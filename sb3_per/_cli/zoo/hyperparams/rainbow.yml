default:
  n_timesteps: 1_000_000
  policy: MlpPolicy

# Rainbow's defaults are the paper's (Hessel et al. 2018).
atari:
  env_wrapper:
    - stable_baselines3.common.atari_wrappers.AtariWrapper
  frame_stack: 4
  policy: CnnPolicy
  n_timesteps: 10_000_000
  replay_buffer_kwargs:
    compress: true

# Ours, from those below. The atoms cover every discounted return.
CartPole-v1: &small
  n_timesteps: 50_000
  policy: MlpPolicy
  policy_kwargs:
    net_arch: [128, 128]
  buffer_size: 50_000
  learning_rate: lin_0.001
  batch_size: 128
  learning_starts: 500
  target_update_interval: 100
  v_min: 0
  v_max: 100

Acrobot-v1:
  <<: *small
  n_timesteps: 100_000
  v_min: -100
  v_max: 0

# Revisiting Rainbow (Obando-Ceron and Castro 2021)
LunarLander-v3:
  n_timesteps: 120_000
  policy: MlpPolicy
  policy_kwargs:
    net_arch: [512, 512]
  buffer_size: 50_000
  learning_rate: 1.0e-3
  batch_size: 128
  learning_starts: 500
  target_update_interval: 300
  v_min: -300
  v_max: 300
