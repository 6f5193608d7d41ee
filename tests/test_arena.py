"""The memory that a cut graph's steps share."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as some

from comfyui_tensorrt_anvil.runtime.arena import Arena
from comfyui_tensorrt_anvil.runtime.errors import BackendError

CPU, KB = torch.device("cpu"), 1024


def play(arena, steps):
    """A step is its scratch's size, and its results' sizes and lifetimes. Fails if a kept result is overwritten."""
    arena.start_round()
    kept, addresses = [], []
    for index, (scratch, results) in enumerate(steps):
        kept = [each for each in kept if each[2] >= index]
        arena.start_step(tensor for tensor, _, _ in kept)
        for size, lifetime in results:
            tensor = arena.take((size,), torch.int32).fill_(len(addresses) + 1)
            kept.append((tensor, len(addresses) + 1, index + lifetime))
            addresses.append(tensor.data_ptr())
        arena.scratch(scratch)[:scratch].zero_()
        assert all((tensor == mark).all() for tensor, mark, _ in kept)
    arena.end_round()
    return addresses


@settings(derandomize=True, deadline=None)
@given(
    some.lists(
        some.tuples(some.integers(0, 4 * KB), some.lists(some.tuples(some.integers(1, KB), some.integers(0, 4)))),
        max_size=12,
    )
)
def test_nothing_that_is_kept_is_overwritten_and_later_rounds_repeat_their_addresses(steps):
    arena = Arena(CPU)
    _, second, third = (play(arena, steps) for _ in range(3))
    assert second == third
    play(Arena(CPU, arena.seating), steps)


def test_small_values_and_scratch_take_the_place_of_a_large_one():
    arena = Arena(CPU)
    play(arena, [(0, [(4 * KB, 0)]), (4 * KB, [(KB, 1), (KB, 1)]), (0, [(2 * KB, 0)])])
    assert arena.nbytes == 4 * 4 * KB


def test_a_request_that_has_grown_is_refused():
    arena = Arena(CPU)
    play(arena, [(KB, [(KB, 0)])])
    with pytest.raises(BackendError, match="needs 2048 bytes, and had 1024"):
        play(arena, [(2 * KB, [(KB, 0)])])
