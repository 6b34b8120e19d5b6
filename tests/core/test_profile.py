"""The file that `anyattn tune` saves: where it lives, and when it is not used."""

import json
import math
import os

import pytest
import torch

import anyattn as aa
from anyattn.backends.cpu.thresholds import thresholds
from anyattn.core import profile
from anyattn.core.profile import Profile

CPU = torch.device("cpu")
MEASURED = Profile(routes={"a class": ["reference", "cpu"]}, thresholds={"long_causal": 77})


@pytest.fixture(autouse=True)
def _a_new_process(monkeypatch, tmp_path):
    monkeypatch.setenv("ANYATTN_PROFILE", str(tmp_path))
    monkeypatch.setattr(profile, "_active", {})


def test_a_saved_profile_is_what_a_later_process_uses():
    profile.save(CPU, MEASURED)
    assert vars(profile.active(CPU)) == vars(MEASURED) and thresholds().long_causal == 77


@pytest.mark.parametrize(
    "value, place",
    [("", "cache/anyattn"), ("On", "cache/anyattn"), (" ~/My Profiles ", "home/My Profiles"), ("~/One.JSON", "home")],
)
def test_where_it_is_saved(monkeypatch, tmp_path, value, place):
    for name, text in {
        "ANYATTN_PROFILE": value,
        "XDG_CACHE_HOME": tmp_path / "cache",
        "HOME": tmp_path / "home",
    }.items():
        monkeypatch.setenv(name, str(text))
    monkeypatch.chdir(tmp_path)
    path = profile.save(CPU, MEASURED)
    assert [*(tmp_path / place).iterdir()] == [path] and profile.find(CPU).profile.routes == MEASURED.routes


@pytest.mark.parametrize("value", ["off", " OFF ", "0"])
def test_it_can_be_switched_off(monkeypatch, value):
    monkeypatch.setenv("ANYATTN_PROFILE", value)
    assert profile.active(CPU) is profile.BUILT_IN
    with pytest.raises(ValueError, match="ANYATTN_PROFILE is off"):
        profile.save(CPU, MEASURED)


DAMAGE = {
    "cut short": (lambda text: text[:-9], "damaged.*JSONDecodeError"),
    "empty": (lambda text: "", "damaged"),
    "a changed figure": (lambda text: text.replace(": 77", ": 78"), "checksum"),
    "a list": (lambda text: "[1]", "no profile"),
    "nested without end": (lambda text: "[" * 10**6, "damaged"),
    "a later format": (lambda text: json.dumps(json.loads(text) | {"format": 2}), "format 2"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_named_once_and_not_used(damage):
    path, (spoil, cause) = profile.save(CPU, MEASURED), DAMAGE[damage]
    path.write_text(spoil(path.read_text()))
    q = torch.randn(1, 300, 2, 8)
    with pytest.warns(UserWarning, match=cause) as warned:
        outs = [aa.attention(q, q, q, causal=True, backend=name) for name in (None, "reference")]
    assert len(warned) == 1 and str(path) in str(warned[0].message) and profile.active(CPU) is profile.BUILT_IN
    torch.testing.assert_close(*outs)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_an_editor_has_saved_again_still_serves(encoding):
    path = profile.save(CPU, Profile(tiles={"a row": {"m": 64}}, thresholds={"part_work": 5000.0}))
    text = json.dumps(json.loads(path.read_text()), indent=4, sort_keys=True)
    path.write_text(text.replace("5000.0", "5000").replace(": 64", ": 64.0").replace("\n", "\r\n"), encoding)
    assert thresholds().part_work == 5000 and repr(profile.active(CPU).tiles) == "{'a row': {'m': 64}}"


@pytest.mark.parametrize(
    "entries",
    [{"thresholds": {"part_work": value}} for value in ("9", None, -1, math.nan, 10**400)]
    + [{part: {"a class": value}} for part in ("routes", "wrong") for value in ("cpu", None, [["cpu"]])],
)
def test_an_odd_value_is_named_even_under_a_matching_checksum(entries):
    profile.save(CPU, Profile(**entries))
    with pytest.warns(UserWarning, match="'part_work' must be a number|'a class' must list"):
        assert profile.active(CPU) is profile.BUILT_IN


def test_a_threshold_that_another_commit_of_this_version_had_is_ignored():
    profile.save(CPU, Profile(thresholds={"gone": 1, "long_causal": 77}))
    assert thresholds().long_causal == 77


def test_what_exists_is_a_file_or_a_folder_whatever_its_name(monkeypatch, tmp_path):
    (folder := tmp_path / "profiles.json").mkdir()
    monkeypatch.setenv("ANYATTN_PROFILE", str(folder))
    monkeypatch.setenv("ANYATTN_PROFILE", str(profile.save(CPU, MEASURED).rename(tmp_path / "sent.txt")))
    assert profile.active(CPU).routes == MEASURED.routes


def test_a_save_keeps_a_link_and_its_files_permissions(tmp_path):
    link = profile.save(CPU, Profile())
    link.symlink_to(shared := link.rename(tmp_path / "shared"))
    shared.chmod(0o640)
    profile.save(CPU, MEASURED)
    assert link.is_symlink() and "a class" in shared.read_text() and shared.stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize(
    "name, value, cause",
    [
        ("torch.__version__", "2.6.0", "stale.*torch 2.6.0"),
        ("anyattn.core.profile.__version__", "0.0.1", "stale.*anyattn 0.0.1"),
        ("anyattn.core.profile._processor", lambda: "Another CPU", "made for Another CPU"),
    ],
)
@pytest.mark.parametrize("one_file", [False, True])
def test_a_stale_or_foreign_file_is_not_used(monkeypatch, tmp_path, name, value, cause, one_file):
    monkeypatch.setenv("ANYATTN_PROFILE", str(tmp_path / ("one.json" if one_file else "")))
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr(name, value)
        path = profile.save(CPU, MEASURED)
    if "CPU" in cause:  # in a folder it would otherwise be that of another machine which shares the home
        path.replace(profile.find(CPU).path)
    with pytest.warns(UserWarning, match=cause):
        assert profile.active(CPU) is profile.BUILT_IN


def test_a_save_that_is_interrupted_leaves_the_last_one(monkeypatch, tmp_path):
    path = profile.save(CPU, MEASURED)

    def interrupted(_):
        raise KeyboardInterrupt

    monkeypatch.setattr(os, "fsync", interrupted)
    with pytest.raises(KeyboardInterrupt):
        profile.save(CPU, Profile())
    assert [*tmp_path.iterdir()] == [path] and profile.active(CPU).routes == MEASURED.routes
