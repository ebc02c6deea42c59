# Settings of Rainbow, with the Atari-100k protocol. "Presets" in the manual gives each one's source.
der: &der
  env_wrapper:
    - stable_baselines3.common.atari_wrappers.AtariWrapper
  frame_stack: 4
  policy: CnnPolicy
  eval_env_wrapper:
    - stable_baselines3.common.atari_wrappers.AtariWrapper: {terminal_on_life_loss: false, clip_reward: false}
  eval_fire_on_life_loss: true
  eval_epsilon: 0.001
  env_kwargs: {frameskip: 1, repeat_action_probability: 0.0, max_num_frames_per_episode: 108_000}
  n_timesteps: 100_000
  buffer_size: 100_000
  learning_starts: 1_600
  learning_rate: 1.0e-4
  train_freq: 1
  target_update_interval: 2_000
  n_steps: 20
  noise_std: 0.1
  policy_kwargs: dict(features_extractor_class=sb3_per.DataEfficientCNN, net_arch=[256])
  replay_buffer_kwargs: {compress: true}

drq:
  <<: *der
  target_update_interval: 1
  n_steps: 10
  n_atoms: 1
  noisy: false
  exploration_fraction: 0.05
  exploration_final_eps: 0.01
  augment_images: true
  policy_kwargs: {}
  replay_buffer_kwargs: {compress: true, prioritization: uniform}
