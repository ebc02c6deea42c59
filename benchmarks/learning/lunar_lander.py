"""Rainbow at the settings of Revisiting Rainbow, the same with uniform replay, and RL Zoo's tuned stock DQN."""

from stable_baselines3 import DQN

from benchmarks.learning.runs import Curve, Evaluations, Job, all_jobs, complete
from benchmarks.learning.settings import ZOO_LUNAR_LANDER, shipped_settings
from sb3_per import Rainbow

TASK = "LunarLander-v3"
ARMS = ("Rainbow", "Rainbow, uniform", "stock DQN")


def run(job: Job) -> Curve:
    if job.arm == "stock DQN":
        steps, settings = ZOO_LUNAR_LANDER
        model = DQN("MlpPolicy", TASK, seed=job.seed, device="cpu", **settings)
    else:
        settings = shipped_settings("rainbow", TASK)
        steps = settings.pop("n_timesteps")
        replay = {"prioritization": "uniform"} if job.arm == "Rainbow, uniform" else {}
        model = Rainbow(env=TASK, seed=job.seed, device="cpu", replay_buffer_kwargs=replay, **settings)
    evaluations = Evaluations(job, 10_000)
    model.learn(steps, evaluations)
    return evaluations.curve


if __name__ == "__main__":
    complete("lunar_lander", all_jobs([TASK], ARMS, n_seeds=5), run)
