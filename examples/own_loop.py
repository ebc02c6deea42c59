"""Double DQN with prioritized 3-step replay on Gymnasium's vector envs, with no SB3 algorithm."""

import argparse
import copy

import gymnasium as gym
import numpy as np
import torch as th

from sb3_per import PrioritizedReplayBuffer

N_ENVS, WARM_UP = 4, 100


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--iterations", type=int, default=10_000, help="each steps all envs and updates once")
    parser.add_argument("--n-steps", type=int, default=3, help="the length of the returns")
    args = parser.parse_args()
    iterations = args.iterations
    th.manual_seed(0)
    rng = np.random.default_rng(0)

    envs = gym.wrappers.vector.RecordEpisodeStatistics(gym.make_vec("CartPole-v1", N_ENVS, "sync"), buffer_length=10)
    spaces = envs.single_observation_space, envs.single_action_space
    buffer = PrioritizedReplayBuffer(
        50_000, *spaces, "cpu", N_ENVS, n_steps=args.n_steps, gamma=0.99, beta=(0.4, 1.0, iterations), seed=0
    )
    linear, relu = th.nn.Linear, th.nn.ReLU()
    online = th.nn.Sequential(linear(4, 128), relu, linear(128, 128), relu, linear(128, 2))
    target, optimizer = copy.deepcopy(online), th.optim.Adam(online.parameters(), lr=5e-4)

    obs, _ = envs.reset(seed=0)
    resets = np.zeros(N_ENVS, bool)
    for iteration in range(1, iterations + 1):
        explores = rng.random(N_ENVS) < max(1 - 5 * iteration / iterations, 0.02)
        action = np.where(explores, rng.integers(2, size=N_ENVS), online(th.as_tensor(obs)).argmax(1).numpy())
        next_obs, reward, terminated, truncated, _ = envs.step(action)
        # An env spends the step after its episode's end on resetting: that row is no transition.
        buffer.add(obs, next_obs, action, reward, terminated, truncated=truncated, mask=~resets)
        obs, resets = next_obs, terminated | truncated
        if iteration < WARM_UP:
            continue

        batch = buffer.sample(64)
        with th.no_grad():
            best = online(batch.next_observations).argmax(1, keepdim=True)
            discounts = buffer.gamma if batch.discounts is None else batch.discounts  # None with n_steps=1
            future = (1 - batch.dones) * discounts * target(batch.next_observations).gather(1, best)
        values, targets = online(batch.observations).gather(1, batch.actions), batch.rewards + future
        optimizer.zero_grad()
        (batch.weights * th.nn.functional.huber_loss(values, targets, reduction="none")).mean().backward()
        optimizer.step()
        buffer.update_priorities(batch.indices, targets - values)

        if iteration % 100 == 0:
            target.load_state_dict(online.state_dict())
        if iteration % 1_000 == 0 or iteration == iterations:
            print(
                f"{iteration * N_ENVS:>7,} steps: mean return {np.mean(envs.return_queue):.0f}, beta {buffer.beta:.2f}"
            )


if __name__ == "__main__":
    main()
