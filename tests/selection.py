"""Chooses the cases of a test that `make test` runs.

Stacked `parametrize` decorators and parametrized fixtures multiply into more cases than there is
time to compile. So the quick tier takes a covering selection: a few cases in which every value of
every parameter occurs. A row of one `parametrize` counts as one value, so a table of cases that
were chosen by hand runs whole.
"""

import collections
import math
import random


def cover(cases, seed):
    """Few of the cases, which between them hold every value. A case is a set of values.

    Each case adds as many new values as any could, so the first ones already differ the most.
    """
    # A fixed order would give every test the same combinations of its parameters.
    candidates = random.Random(seed).sample(cases, len(cases))
    chosen, missing = [], set().union(*cases)
    while missing:
        chosen.append(max(candidates, key=lambda case: len(case & missing)))
        missing -= chosen[-1]
    return chosen


def quick_cases(cases, seed):
    """Selects from one test's cases. Each is a frozenset of (parameter, value) pairs.

    A primary backend runs every value. A secondary backend runs a quarter of such a selection, and
    any value that no other backend has run. The emulator also runs every `layout`, because the
    layouts reach the strategies that only GPUs have.
    """
    by_backend = collections.defaultdict(list)
    for case in cases:
        by_backend[dict(case).get("backend")].append(case)

    chosen = set()
    for backend in sorted(by_backend, key=lambda backend: bool(backend and backend.is_secondary)):
        own = cover(by_backend[backend], f"{seed} {backend}")
        share = math.ceil(len(own) / 4) if backend and backend.is_secondary else len(own)
        seen = set().union(*chosen)
        if backend and backend.is_emulated:
            seen = {(name, value) for name, value in seen if name != "layout"}
        for place, case in enumerate(own):
            if place < share or case - seen:
                chosen.add(case)
                seen |= case
    return chosen


def values_of(item):
    """A pytest item as a case for `quick_cases`."""
    given = dict(item.callspec.params)
    values = {("backend", given.pop("backend"))} if "backend" in given else set()
    rows = [mark.args[0] for mark in item.iter_markers("parametrize")]
    rows = [row.replace(",", " ").split() if isinstance(row, str) else row for row in rows]
    rows += [[fixture] for fixture in given.keys() - set().union(*rows)]
    # Values may be arrays, which have no hash. Cases that share a row share its very objects.
    return frozenset(values | {(" ".join(row), tuple(id(given[n]) for n in row)) for row in rows})


def left_out(items):
    """The pytest items that the quick tier does not take."""
    by_test = collections.defaultdict(dict)
    for item in items:
        if hasattr(item, "callspec"):
            by_test[item.parent.nodeid, item.originalname][item] = values_of(item)
    for (_, name), cases in by_test.items():
        chosen = quick_cases(list(cases.values()), name)
        yield from (item for item, case in cases.items() if case not in chosen)
