"""`anyattn run` leaves the packages that look for flash-attn working, and serves those that need it."""

import pytest


def test_packages_import_and_choose_as_they_do_without_anyattn(program):
    plain = program("imports.py", "doors", options=None)
    assert program("imports.py", "doors") == plain
    assert plain["diffusers_has_xformers"]


@pytest.mark.parametrize(
    "script, packages",
    [
        ("xformers_biases.py", "doors"),
        ("modernbert.py", "transformers-4"),
        ("openrlhf_gather.py", "doors"),
        ("titan.py", "doors"),
    ],
)
def test_a_consumer_matches_its_plain_path(program, script, packages):
    """Each program compares the two itself, and names the function that served it."""
    assert program(script, packages).startswith("anyattn.shims.")
