"""Env steps until MountainCar is solved: DQfD with ten scripted episodes, beside PrioritizedDQN with none."""

import copy

from benchmarks.learning.runs import Curve, Evaluations, Job, all_jobs, complete, example
from benchmarks.learning.settings import ZOO_DQN
from sb3_per import DQfD, PrioritizedDQN

record_expert = example("dqfd_mountain_car")["record_expert"]
TASK = "MountainCar-v0"
ARMS = ("DQfD", "PrioritizedDQN", "PrioritizedDQN, 10-step")
STEPS, SETTINGS = ZOO_DQN[TASK]
TIME_LIMIT = 200


class UntilSolved(Evaluations):
    """Ends a run once every evaluation episode has reached the flag, twice in a row."""

    in_a_row = 0

    def _on_step(self) -> bool:
        if self.num_timesteps % self.interval == 0:
            all_arrive = min(self.evaluate(self.model)) > -TIME_LIMIT
            self.in_a_row = self.in_a_row + 1 if all_arrive else 0
        return self.in_a_row < 2


def pretrained(seed: int) -> DQfD:
    model = DQfD(
        "MlpPolicy",
        TASK,
        learning_rate=4e-3,
        buffer_size=10_000,
        batch_size=128,
        gamma=0.98,
        train_freq=16,
        gradient_steps=8,
        target_update_interval=600,
        exploration_fraction=0.1,
        policy_kwargs={"net_arch": [256, 256]},
        seed=seed,
        device="cpu",
    )
    record_expert(model, seed, episodes=10)
    model.pretrain(5_000)
    return model


def run(job: Job) -> Curve:
    """Return the last evaluation. Its step is beyond the run's end if the task was never solved."""
    if job.arm == "DQfD":
        model = pretrained(job.seed)
    else:
        n_steps = 10 if "10-step" in job.arm else 1
        settings = copy.deepcopy(SETTINGS)
        model = PrioritizedDQN("MlpPolicy", TASK, n_steps=n_steps, seed=job.seed, device="cpu", **settings)
    evaluations = UntilSolved(job, 1_000)
    model.learn(STEPS, evaluations)
    step, score = evaluations.curve[-1]
    if evaluations.in_a_row < 2:
        step = STEPS + 1
    return [(step, score)]


if __name__ == "__main__":
    complete("demonstrations", all_jobs([TASK], ARMS, n_seeds=5), run)
