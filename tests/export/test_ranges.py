"""An export is checked at two or three sizes, and must hold at all others in its range."""

import pytest

from support import assert_same_picture, engine, load, prompt
from support.table import BY_ID

RANGE = {"min_width": 16, "max_width": 256, "min_height": 16, "max_height": 256, "min_batch_size": 1}
OTHERS = ["sd15", "flux", "z_image", "auraflow", "qwen_image"]


@pytest.mark.parametrize("case", ["sd35_medium", *(pytest.param(each, marks=pytest.mark.full) for each in OTHERS)])
def test_odd_and_even_numbers_of_patches_one_row_and_one_token(case, backend):
    """SD3 crops its positions by a division that rounds down, from a negative number."""
    model, fast = load(BY_ID[case].kind), engine(BY_ID[case].kind, backend, **RANGE)
    for width, height, tokens in ((144, 160, 77), (16, 48, 1), (168, 104, 33)):
        settings = {"width": width, "height": height, "positive": prompt(model, 1, tokens), "cfg": 1.0, "steps": 1}
        assert_same_picture(fast, model, **settings)
