"""The stage plan: which segments run together, and on which device. Plain data, no torch."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from itertools import accumulate, groupby, permutations
from typing import Callable, Iterable, Iterator, Mapping, Sequence

from ...util.errors import UserError
from .costs import Cost

Costs = Sequence[Cost]


def stack_of(segment: str) -> str:
    """The stack of blocks that a segment is one of, if any."""
    return segment.rpartition(".")[0]


@dataclass(frozen=True)
class Stage:
    device: int
    segments: tuple[str, ...]

    @property
    def blocks(self) -> int:
        return sum(bool(stack_of(name)) for name in self.segments)


def depths(costs: Costs) -> tuple[int, ...]:
    """The blocks in each stack: an encoder's, and maybe a decoder's."""
    return tuple(Counter(filter(None, (stack_of(cost.name) for cost in costs))).values())


def devices_spanned(costs: Costs, pipeline: Sequence[int]) -> int:
    """How many devices a --pipeline asks for: encoder and decoder each span the same ones."""
    totals, (first, *others) = list(accumulate(pipeline)), depths(costs)
    if totals[-1] != first + sum(others) or first not in totals:
        needed = f"the model's {first} blocks"
        if others:
            needed = f"the encoder's {first} blocks and then the decoder's {others[0]}"
        example = [n for depth in depths(costs) for n in _even(depth, min(2, depth))]
        raise UserError(
            f"--pipeline {' '.join(map(str, pipeline))} does not add up to {needed}. Try "
            f"--pipeline {' '.join(map(str, example))}, or leave it out to have it planned."
        )
    encoder_stages = totals.index(first) + 1
    return max(encoder_stages, len(pipeline) - encoder_stages)


def stages_of(costs: Costs, pipeline: Sequence[int], devices: int) -> tuple[Stage, ...]:
    """Deal the stages to the devices in turn. What leads into a block goes with that block."""
    if len(pipeline) < devices:
        raise UserError(
            f"--pipeline has {len(pipeline)} stages, too few for {devices} devices. Give each "
            "device a stage, or leave --pipeline out to have it planned."
        )
    groups: list[list[str]] = [[] for _ in pipeline]
    ends, blocks_seen = list(accumulate(pipeline)), 0
    for cost in costs:
        index = min(sum(end <= blocks_seen for end in ends), len(groups) - 1)
        groups[index].append(cost.name)
        blocks_seen += bool(stack_of(cost.name))
    return tuple(Stage(index % devices, tuple(names)) for index, names in enumerate(groups))


def forward_stages(stages: Sequence[Stage]) -> int:
    """Neighbours on one device merge, so this counts the changes of device, plus one."""
    return 1 + sum(a.device != b.device for a, b in zip(stages, stages[1:]))


def stages_for(stages: Sequence[Stage], segments: Sequence[str]) -> tuple[Stage, ...]:
    """The stages as they run a program with these segments: neighbours on one device are one.

    A program that is not the planned one, such as an encoder without its decoder, is spread
    evenly over all the devices, so that it needs as many as the planned one does.
    """
    if list(segments) != [name for stage in stages for name in stage.segments]:
        embed, *blocks, head = segments
        sizes = _even(len(blocks), min(len(blocks), 1 + max(stage.device for stage in stages)))
        groups = [blocks[end - size : end] for size, end in zip(sizes, accumulate(sizes))]
        groups[0].insert(0, embed)
        groups[-1].append(head)
        return tuple(Stage(device, tuple(group)) for device, group in enumerate(groups))
    return tuple(
        Stage(device, tuple(name for stage in run for name in stage.segments))
        for device, run in groupby(stages, lambda stage: stage.device)
    )


def feeds(
    stages: Sequence[Stage], inputs: Iterable[str], reads: Mapping[str, Sequence[str]]
) -> list[tuple[str, list[int]]]:
    """The tensors that the host sends to an IPU pipeline: each one's input, and its stages.

    PopART cannot recompute from one tensor in two stages of an IPU, so each stage gets its own
    copy. Images are large, so they travel on from the embedding to a loss on another IPU.
    """
    found = []
    for name in inputs:
        readers = [
            index
            for index, stage in enumerate(stages)
            if any(name in reads[segment] for segment in stage.segments)
        ]
        if name.endswith("images") and len({stages[index].device for index in readers}) > 1:
            found.append((name, readers))
        else:
            found += [(name, [index]) for index in readers]
    return found


def balanced(
    costs: Costs,
    devices: int,
    most_stages: int,
    overflow: Callable[[Sequence[Stage]], float] = lambda _: 0.0,
) -> tuple[int, ...]:
    """The blocks for each stage that overflow memory least, and then balance time best."""
    flops = {cost.name: cost.flops for cost in costs}

    def badness(parts: list[list[int]]) -> tuple[float, int, int]:
        stages = stages_of(costs, [count for part in parts for count in part], devices)
        loads = [0] * devices
        for stage in stages:
            loads[stage.device] += sum(flops[name] for name in stage.segments)
        return overflow(stages), max(loads), sum(load * load for load in loads)

    layouts = list(_layouts(costs, devices, most_stages))
    if not layouts:
        raise UserError(
            f"{sum(depths(costs))} blocks cannot be spread over {devices} devices. Use fewer."
        )
    starts = [[_even(*pair) for pair in zip(depths(costs), counts)] for counts in layouts]
    best = min(
        (_improved(parts, badness) for parts in sorted(starts, key=badness)[:3]), key=badness
    )
    return tuple(count for part in best for count in part)


def _layouts(costs: Costs, devices: int, most_stages: int) -> Iterator[tuple[int, ...]]:
    """Numbers of encoder and decoder stages: one stage on each device, or one of each kind."""
    if len(depths(costs)) == 1:
        layouts: list[tuple[int, ...]] = [(devices,)]
    else:
        layouts = [(first, devices - first) for first in range(1, devices)]
        shared = (devices, min(devices, depths(costs)[1]))
        if devices == 1 or sum(shared) <= most_stages:
            layouts.insert(0, shared)
    return (counts for counts in layouts if all(n <= d for n, d in zip(counts, depths(costs))))


def dealt(segments: int, stages: int) -> list[range]:
    """A teacher's segments for each of the student's stages. The first starts with the images."""
    sizes = _even(segments, stages)[::-1]
    return [range(end - size, end) for size, end in zip(sizes, accumulate(sizes))]


def _even(blocks: int, stages: int) -> list[int]:
    return [(blocks + index) // stages for index in range(stages)]


def _improved(
    parts: list[list[int]], badness: Callable[[list[list[int]]], tuple[float, int, int]]
) -> list[list[int]]:
    """Move one block at a time, for as long as that helps."""
    least = badness(parts)
    improving = True
    while improving:
        improving = False
        for part in parts:
            for giver, taker in permutations(range(len(part)), 2):
                if part[giver] == 1:
                    continue
                part[giver] -= 1
                part[taker] += 1
                trial = badness(parts)
                if trial < least:
                    least, improving = trial, True
                else:
                    part[giver] += 1
                    part[taker] -= 1
    return parts
