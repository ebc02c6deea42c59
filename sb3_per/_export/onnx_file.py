"""``export_onnx``, and its one call of torch's exporter."""

from __future__ import annotations

import contextlib
import io
import json
import logging
import os
import warnings
from collections.abc import Iterator
from unittest import mock

import torch as th
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from sb3_per._export import isolation
from sb3_per._export.agent import Agent
from sb3_per._export.checking import check_file
from sb3_per._export.interface import STATE, interface_of
from sb3_per._export.overrides import refuse_overrides
from sb3_per._export.samples import sample_inputs
from sb3_per._store.labels import labels_of
from sb3_per._util.atomic import replacing
from sb3_per._util.optional import require

_OLDEST_TORCH = "2.7"
_EXAMPLE_ROWS = 3  # torch would take a single row for a fixed size


def export_onnx(model: OffPolicyAlgorithm, path: str | os.PathLike[str]) -> None:
    """Write a model's deterministic policy as one ONNX file, which runs without Python or torch.

    The file normalises observations as the model's ``VecNormalize`` does, keeps to masks, and gives actions in the
    env's units. It is compared with ``predict`` before it takes the place of ``path``, and the model stays as it was.
    It needs the extra ``onnx``, and torch 2.7 or later.

    ```python
    import numpy as np
    import onnxruntime

    from sb3_per import PrioritizedDQN, export_onnx

    model = PrioritizedDQN("MlpPolicy", "CartPole-v1").learn(200)
    export_onnx(model, "agent.onnx")

    obs = np.zeros((1, 4), np.float32)
    (action,) = onnxruntime.InferenceSession("agent.onnx").run(["action"], {"obs": obs})
    ```

    The file takes any number of rows, under these names:

    - ``obs``, or one input for each key of a Dict, in the shape and dtype of ``model.observation_space`` and before
      ``VecNormalize``. A key that is another input's or output's name gets the prefix ``obs_``.
    - ``action_mask``, as booleans, for a model with ``action_masking`` whose observations lack it. A decision for which
      nothing is allowed is allowed all.
    - ``h`` and ``c``, an LSTM's state, each ``(1, rows, lstm_hidden_size)``. They are zeros at an episode's start.

    It gives ``action``, as ``predict`` does, and an LSTM's ``next_h`` and ``next_c``. If ``read_log`` has numbered the
    actions, the file's metadata has their ``action_labels``, as JSON.

    :param model: one of our algorithms, or an off-policy one of SB3 or sb3-contrib. The files of those two do not hold
        ``VecNormalize``'s statistics, so load such a model with its ``VecNormalize`` as the env.
    :param path: the file to write
    :raises ValueError: if the model acts in a way that no file can, as by a rule in its own ``predict``
    """
    _check_requirements()
    _check_model(model)
    interface = interface_of(model)
    with isolation.restored_afterwards(model), replacing(path) as file:
        refuse_overrides(model, interface)
        contents = _serialized(Agent(isolation.policy_on_cpu(model), interface))
        check_file(contents, model, interface)
        file.write(contents)


def _check_requirements() -> None:
    for package in ("onnx", "onnxscript", "onnxruntime"):
        require(package, "onnx")
    if th.__version__ < _OLDEST_TORCH:
        raise ImportError(
            f"export_onnx needs torch {_OLDEST_TORCH} or later, and this is {th.__version__}. "
            f'Run: pip install "torch>={_OLDEST_TORCH}"'
        )


def _check_model(model: object) -> None:
    if not isinstance(model, OffPolicyAlgorithm):
        raise TypeError(f"model must be an off-policy algorithm, such as a DQN or a SAC, got {type(model).__name__}")
    weights = list(model.policy.parameters())
    if not weights:
        raise TypeError(f"export_onnx needs a policy in torch, and {type(model.policy).__name__} has no torch weights")
    if any(weight.isnan().any() for weight in weights):
        raise ValueError("the model's weights hold NaN, so its training has diverged: export an earlier checkpoint")


def _serialized(agent: Agent) -> bytes:
    """Capture the agent, and return the contents of its file."""
    arrays = sample_inputs(agent.interface, _EXAMPLE_ROWS)
    inputs = {name: th.from_numpy(array) for name, array in arrays.items()}
    row_axes = {name: {0: "rows"} for name in inputs}
    if agent.interface.lstm_hidden_size:
        row_axes.update({name: {1: "rows"} for name in STATE})

    try:
        # A distribution checks its arguments by an `if` on their values, which no graph can hold.
        with _quiet_exporter(), mock.patch.object(th.distributions.Distribution, "_validate_args", False):
            program = th.onnx.export(
                agent,
                kwargs={"inputs": inputs},
                input_names=list(inputs),
                output_names=agent.interface.output_names,
                dynamic_shapes={"inputs": row_axes},
                dynamo=True,
                verbose=False,
            )
    except th.onnx.OnnxExporterError as error:
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise ValueError(
            f"torch cannot export this policy: {reason}\nIts networks must compute in torch alone, for any number of "
            "rows: replace NumPy by torch's functions, len(obs) by obs.shape[0], and an `if` on a tensor's values by "
            "torch.where"
        ) from error

    assert program is not None
    passes = require("onnx_ir.passes.common", "onnx")
    passes.NameFixPass()(program.model)  # torch may have given an inner value the name of a Dict's key
    passes.ClearMetadataAndDocStringPass()(program.model)  # which holds stack traces, with the user's paths
    labels = labels_of(agent.policy.action_space)
    if labels is not None:
        program.model.metadata_props["action_labels"] = json.dumps(labels)
    return program.model_proto.SerializeToString()


@contextlib.contextmanager
def _quiet_exporter() -> Iterator[None]:
    """Silence the exporter's notes on its own workings. Whether the file is right is checked afterwards."""
    disabled_level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(disabled_level)
