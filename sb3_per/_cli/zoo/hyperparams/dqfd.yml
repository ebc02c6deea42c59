# Demonstrations come with a prepared model: see "Demonstrations" in the command line's manual.
default:
  n_timesteps: 100_000
  policy: MlpPolicy

atari:
  env_wrapper:
    - stable_baselines3.common.atari_wrappers.AtariWrapper
  frame_stack: 4
  n_timesteps: 10_000_000
  policy: CnnPolicy
  policy_kwargs:
    dueling: true
  replay_buffer_kwargs:
    compress: true
