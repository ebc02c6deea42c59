"""As few cases as it takes to hold every pair of settings."""

import itertools
import random

import pytest


def covering_array(choices, needs):
    """``needs`` maps a setting to the values of other choices that alone go with it.

    Greedy: each case starts from a pair that is left, and then takes the values that cover the most others.
    """

    def is_allowed(case):
        needed = [need for setting in case.items() for need in needs.get(setting, {}).items()]
        return all(case.get(name, values[0]) in values for name, values in needed)

    def pairs_in(case):
        return set(itertools.combinations([(name, case[name]) for name in choices if name in case], 2))

    settings = [(name, value) for name, values in choices.items() for value in values]
    left = [pair for pair in itertools.combinations(settings, 2) if len(dict(pair)) == 2 and is_allowed(dict(pair))]
    rng, cases = random.Random(0), []
    while left:
        wanted, candidates = set(left), []
        for _ in range(8):
            case = dict(rng.choice(left))
            for name in rng.sample([name for name in choices if name not in case], len(choices) - 2):
                longer = [one for value in choices[name] if is_allowed(one := case | {name: value})]
                case = max(longer, key=lambda one: len(pairs_in(one) & wanted), default=case)
            candidates += [case] * (len(case) == len(choices))
        cases.append(max(candidates, key=lambda one: len(pairs_in(one) & wanted)))
        left = [pair for pair in left if pair not in pairs_in(cases[-1])]
    return cases


def as_parameters(choices, needs):
    """For pytest, named by what is not the first value of its choice."""
    parameters = []
    for number, case in enumerate(covering_array(choices, needs)):
        changed = [f"{name}={case[name]}" for name, values in choices.items() if case[name] != values[0]]
        marks = [pytest.mark.device] * case["device"]
        parameters.append(pytest.param(case, marks=marks, id=f"{number}:{','.join(changed)}"[:60]))
    return parameters
