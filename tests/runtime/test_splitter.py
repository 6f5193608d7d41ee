import math
from collections import namedtuple

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from comfyui_tensorrt_anvil.runtime.errors import UnsupportedError
from comfyui_tensorrt_anvil.runtime.prompts import own_lengths, run_at_own_lengths
from comfyui_tensorrt_anvil.runtime.splitter import run_in_chunks, take_rows

seeded = settings(derandomize=True, max_examples=200, deadline=None, database=None)
Pair = namedtuple("Pair", "first second")


def make_call(chunks, rows_per_chunk, shared, seed):
    """As ComfyUI batches them: each chunk is one conditioning, over all the latents."""
    rows, generator = chunks * rows_per_chunk, torch.Generator().manual_seed(seed)

    def draw(name, *shape):
        return torch.randint(-99, 99, (1 if name in shared else rows, *shape), generator=generator).double()

    return {
        "x": draw("x", 3),
        "context": draw("context", 2, 3),
        "control": {"output": [draw("control", 3), None], "middle": []},
        "ref_latents": [draw("references", 3), (Pair(draw("nested", 3), "text"),)],
        "scale": torch.tensor(3.0),
        "transformer_options": {
            "cond_or_uncond": [index % 2 for index in range(chunks)],
            "uuids": [10 + index for index in range(chunks)],
            "sigmas": torch.arange(rows_per_chunk).double() + 1,
            "sample_sigmas": torch.arange(rows + 3).double(),
        },
    }


def network(call, frames=1):
    """Reads every input in the way that ComfyUI's patches do, and mixes the frames of a clip."""
    x, options = call["x"], call["transformer_options"]
    per_chunk = len(x) // len(options["cond_or_uncond"])
    by_row = [
        [
            options["cond_or_uncond"][row // per_chunk],
            options["uuids"][row // per_chunk],
            float(options["sigmas"][row % len(options["sigmas"])]),
        ]
        for row in range(len(x))
    ]
    assert call["control"]["output"].pop() is None
    total = x * call["scale"] + 5 * call["context"].sum(1) + 7 * call["control"]["output"].pop()
    total = total + 11 * call["ref_latents"][0] + 13 * call["ref_latents"][1][0].first + options["sample_sigmas"].sum()
    total = total + 1000 * torch.tensor(by_row)
    return total.unflatten(0, (-1, frames)).cumsum(1).flatten(0, 1)


@seeded
@given(
    chunks=st.integers(1, 4),
    clips_per_chunk=st.integers(1, 5),
    frames=st.integers(1, 3),
    low=st.integers(1, 5),
    extra=st.integers(0, 4),
    shared=st.sets(st.sampled_from(["context", "control", "references", "nested"])),
    seed=st.integers(0, 999),
)
def test_split_equals_unsplit_in_the_fewest_calls(chunks, clips_per_chunk, frames, low, extra, shared, seed):
    sizes = []

    def engine(piece):
        sizes.append(len(piece["x"]) / frames)
        return network(piece, frames)

    def call():
        return make_call(chunks, clips_per_chunk * frames, shared, seed)

    assert torch.equal(run_in_chunks(engine, call(), low, low + extra, frames), network(call(), frames))
    clips = chunks * clips_per_chunk
    assert len(sizes) == math.ceil(clips / (low + extra))
    assert all(size in range(low, low + extra + 1) for size in sizes)
    assert sum(sizes) == max(clips, low * len(sizes)), "padded more than it had to"


def test_seven_rows_on_a_fixed_two_take_four_calls():
    seen = []
    output = run_in_chunks(lambda piece: seen.append(piece["x"].tolist()) or piece["x"], {"x": torch.arange(7)}, 2, 2)
    assert seen == [[0, 1], [2, 3], [4, 5], [6, 6]]
    assert output.tolist() == list(range(7))


@pytest.mark.parametrize("max_rows", [2, 4])
def test_a_leading_dimension_that_is_neither_one_nor_the_batch_is_refused_by_name(max_rows):
    call = {"x": torch.zeros(4, 1), "control": {"output": [torch.zeros(4, 1), torch.zeros(3, 1)]}}
    with pytest.raises(UnsupportedError, match=r"control\['output'\]\[1\].*\[3, 1\].*4 rows"):
        run_in_chunks(lambda piece: piece["x"], call, 1, max_rows)


def test_options_are_shared_except_those_that_follow_rows():
    call = make_call(2, 3, set(), 0)
    patches = call["transformer_options"]["patches"] = {"attn1": [torch.zeros(6)]}
    options = take_rows(call, [2, 3])["transformer_options"]
    assert options["patches"] is patches
    assert (options["cond_or_uncond"], options["uuids"], options["sigmas"].tolist()) == ([0, 1], [10, 11], [3, 1])
    assert call["transformer_options"]["cond_or_uncond"] == [0, 1]


def test_a_list_shaped_latent_is_not_split():
    call, seen = {"x": [torch.zeros(5, 2), torch.zeros(5, 3)]}, []
    run_in_chunks(seen.append, call, 1, 2)
    assert len(seen) == 1 and seen[0] is call


def test_a_batch_that_would_cut_a_clip_is_refused():
    with pytest.raises(UnsupportedError, match=r"21 rows.*14-frame"):
        run_in_chunks(lambda piece: piece["x"], {"x": torch.zeros(21)}, 1, 1, rows_per_clip=14)


@seeded
@given(lengths=st.lists(st.integers(1, 8), min_size=1, max_size=5), seed=st.integers(0, 999))
def test_repeated_prompts_run_at_their_own_lengths(lengths, seed):
    generator, common = torch.Generator().manual_seed(seed), math.lcm(*lengths)
    context = torch.stack([torch.rand(n, 3, generator=generator).double().repeat(common // n, 1) for n in lengths])
    call, seen = {"x": torch.rand(len(lengths), 3, generator=generator).double(), "context": context}, []

    def attend(piece):
        seen.append(piece["context"].shape[1])
        return torch.nn.functional.scaled_dot_product_attention(piece["x"][:, None], *[piece["context"]] * 2)[:, 0]

    assert own_lengths(context) == lengths
    apart = run_at_own_lengths(attend, call)
    assert sorted(seen) == sorted(set(lengths))
    torch.testing.assert_close(apart, attend(call))
