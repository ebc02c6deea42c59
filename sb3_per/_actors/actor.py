"""One actor, whichever back end runs it: it reads the learner's messages, and answers them."""

from __future__ import annotations

import pickle
import random
import traceback
from collections.abc import Callable

import cloudpickle
import gymnasium as gym
import numpy as np
import torch as th
from stable_baselines3.common.vec_env import VecEnv

from sb3_per._actors.messages import Briefing, Failure, Identity, Orders
from sb3_per._actors.model_copy import ModelCopy


class Actor:
    """Takes and gives pickles, so that a back end only has to carry bytes.

    :param is_told_to_stop: is asked at each step of the env, so that the learner can end a long chunk
    """

    def __init__(self, is_told_to_stop: Callable[[], bool] = lambda: False) -> None:
        self._is_told_to_stop = is_told_to_stop
        self._env: gym.Env | VecEnv | None = None

    def play(
        self,
        briefing: bytes | None,
        identity: Identity | None,
        env_calls: list[bytes],
        request: bytes,
        weights: bytes | None,
    ) -> bytes:
        """Do what the learner asks, and return a ``Chunk``, ``Answers`` or a ``Failure``.

        :param briefing: comes with ``identity``, the first time only
        :param env_calls: each is an ``EnvCall`` to make first, whose answers nobody waits for
        :param request: ``Orders`` for a chunk, or an ``EnvCall`` to answer
        :param weights: to play the chunk with, if they have changed
        """
        try:
            if briefing is not None and identity is not None:
                self._start(briefing, identity)
            for call in env_calls:
                self._copy.answer(pickle.loads(call))
            if briefing is not None and env_calls:  # the first episodes, too, must follow a curriculum
                self._copy.reset_envs()
            wanted = pickle.loads(request)
            if isinstance(wanted, Orders):
                return cloudpickle.dumps(self._copy.play(wanted, weights))
            return cloudpickle.dumps(self._copy.answer(wanted))
        except Exception as error:
            return pickle.dumps(Failure(_pickled_if_possible(error), traceback.format_exc()))

    def close(self) -> None:
        if self._env is not None:
            self._env.close()

    def _start(self, pickled_briefing: bytes, identity: Identity) -> None:
        th.set_num_threads(1)
        # First, since the modules that the briefing imports and make_env may draw random numbers.
        random.seed(identity.seed)
        np.random.seed(identity.seed)
        th.manual_seed(identity.seed)
        briefing: Briefing = pickle.loads(pickled_briefing)
        self._env = briefing.make_env(identity.number)
        self._copy = ModelCopy(briefing, identity, self._env, self._is_told_to_stop)


def _pickled_if_possible(error: Exception) -> bytes | None:
    try:
        return cloudpickle.dumps(error)
    except Exception:
        return None
