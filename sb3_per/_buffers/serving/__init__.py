"""How a buffer serves the model that uses it. SB3 tells a custom buffer nothing, so the buffer finds out.

A stock model's loss gets its importance weights in ``weighting.py``. A batch takes this way there:

1. ``sample`` calls ``Link.draw`` (``link.py``), which finds the model's ``train()`` on the call stack (``callers.py``).
2. ``Training.serve`` (``training.py``) returns the batch with marked rewards.
3. The mark follows the rewards into the target, and on to where the target meets the values (``marks.py``).
4. There a hook multiplies the values' gradient by the weights, and feeds the TD errors back (``weighting.py``).

Our own algorithms weight their loss themselves, and their batches are not marked. ``handover.py`` has the settings that
a buffer gets from any model, and ``refusals.py`` the errors for a model that cannot be served.
"""
