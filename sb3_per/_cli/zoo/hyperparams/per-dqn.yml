default:
  n_timesteps: 1_000_000
  policy: MlpPolicy

# Rainbow's (Hessel et al. 2018), with DQN's epsilon-greedy exploration.
atari:
  env_wrapper:
    - stable_baselines3.common.atari_wrappers.AtariWrapper
  frame_stack: 4
  n_timesteps: 10_000_000
  policy: CnnPolicy
  policy_kwargs:
    dueling: true
  buffer_size: 1_000_000
  replay_buffer_kwargs:
    alpha: 0.5
    compress: true
  n_steps: 3
  learning_rate: 6.25e-5
  batch_size: 32
  learning_starts: 20_000
  target_update_interval: 8_000
  train_freq: 4
  exploration_fraction: 0.00625
  exploration_final_eps: 0.01

# The rest start from RL Zoo's values for DQN. benchmarks/learning/tuning.py chose the changes.
CartPole-v1:
  n_timesteps: 50_000
  policy: MlpPolicy
  policy_kwargs:
    net_arch: [256, 256]
  buffer_size: 100_000
  n_steps: 3
  gamma: 0.99
  learning_rate: lin_0.0023
  batch_size: 64
  learning_starts: 1_000
  target_update_interval: 10
  train_freq: 256
  gradient_steps: 128
  exploration_fraction: 0.16
  exploration_final_eps: 0.04

Acrobot-v1:
  n_timesteps: 100_000
  policy: MlpPolicy
  policy_kwargs:
    net_arch: [256, 256]
  buffer_size: 50_000
  n_steps: 1
  gamma: 0.99
  learning_rate: lin_0.00063
  batch_size: 128
  learning_starts: 0
  target_update_interval: 250
  train_freq: 4
  gradient_steps: -1
  exploration_fraction: 0.12
  exploration_final_eps: 0.1

MountainCar-v0:
  n_timesteps: 60_000
  policy: MlpPolicy
  policy_kwargs:
    net_arch: [256, 256]
  buffer_size: 10_000
  n_steps: 5
  gamma: 0.98
  learning_rate: lin_0.004
  batch_size: 64
  learning_starts: 1_000
  target_update_interval: 600
  train_freq: 16
  gradient_steps: 8
  exploration_fraction: 0.2
  exploration_final_eps: 0.07

# RL Zoo's CartPole with the velocities hidden
CartPoleNoVel-v1:
  n_timesteps: 100_000
  policy: MlpLstmPolicy
  policy_kwargs:
    lstm_hidden_size: 64
    net_arch: [64]
    dueling: true
  normalize:
    norm_reward: false
  value_rescaling: true
  buffer_size: 100_000
  n_steps: 5
  gamma: 0.98
  learning_rate: lin_0.001
  batch_size: 32
  learning_starts: 1_000
  target_update_interval: 500
  train_freq: 8
  exploration_fraction: 0.2
  exploration_final_eps: 0.02
