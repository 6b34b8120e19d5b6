"""Random trees and range masks, and what they mean, written out pair by pair."""

import itertools

import torch


def random_tree(rng, segments, longest):
    """Lengths and parents in depth-first order."""
    lengths, parents, path = [], [], []
    for segment in range(segments):
        del path[rng.choice([len(path), rng.randint(0, len(path)), max(len(path) - 1, 0)]) :]
        lengths.append(rng.choice([0, 1, 64, rng.randint(1, longest), rng.randint(1, longest)]))
        parents.append(path[-1] if path else -1)
        path.append(segment)
    return lengths, parents


def paths_of(lengths, parents):
    """For each segment, the tokens from its root to its end."""
    starts, paths = [0, *itertools.accumulate(lengths)], []
    for segment, parent in enumerate(parents):
        paths.append((paths[parent] if parent >= 0 else []) + list(range(starts[segment], starts[segment + 1])))
    return paths


def random_ranges(rng, batch, queries, keys, count):
    """Starts and ends in runs, so that blocks come empty, full and partial."""

    def runs():
        rows = []
        while len(rows) < keys:
            start, end = sorted(rng.choice([0, queries, min(128, queries), rng.randint(0, queries)]) for _ in range(2))
            slope = rng.choice([0, 0, 1])
            rows += [(min(start + slope * at, end), end) for at in range(rng.choice([1, 40, 200]))]
        return rows[:keys]

    return torch.tensor([[runs() for _ in range(count)] for _ in range(batch)]).transpose(1, 2).unbind(-1)


def dense_mask(starts, ends, queries):
    """bool `[B, 1, queries, keys]`."""
    rows = torch.arange(queries, device=starts.device)[:, None, None]
    return ((starts[:, None] <= rows) & (rows < ends[:, None])).any(-1)[:, None]
