"""Actors that play in other processes, or on a Ray cluster, for one learner.

An *actor* here is always such a player, and never the network of that name in SAC or TD3. A *chunk* is the steps that
an actor plays with one set of weights, and sends together.

The learner's side is ``learner``, which runs our loop on a ``feed`` of the chunks that a ``team`` collects. The team
reaches each actor through a ``handle``: one of ``processes``, or of a Ray ``cluster``. The other side is ``actor``,
which plays with a ``model_copy``. All that passes between the two sides is in ``messages``.
"""
