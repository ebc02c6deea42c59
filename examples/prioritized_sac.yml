# sb3-per train --algo sac --env Pendulum-v1 --conf-file examples/prioritized_sac.yml
Pendulum-v1:
  n_timesteps: 20_000
  policy: MlpPolicy
  learning_rate: 1.0e-3
  replay_buffer_class: prioritized
  replay_buffer_kwargs:
    prioritization: lap
  callback: sb3_per.PrioritizedReplayCallback
