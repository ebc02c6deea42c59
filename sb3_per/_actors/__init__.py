"""Actors that play in other processes, or on a Ray cluster, for one learner."""
