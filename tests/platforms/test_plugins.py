"""A third party's platform and backend, found through entry points. The first test installs the manual's example."""

import re
import sys
from pathlib import Path

import pytest
import torch

import anyattn as aa
from anyattn.backends import registry
from anyattn.cli import doctor
from anyattn.dispatch import cache
from anyattn.platforms import selection
from tests.stand_ins import gpus

MANUAL = (Path(__file__).parents[2] / "docs" / "platforms.md").read_text(encoding="utf-8").split("## Plugins")[1]
MODULE = re.search(r"```python\n(.*?)```", MANUAL, re.S)[1]
ENTRY_POINTS = re.sub(r'project\.entry-points\.|"', "", re.search(r"```toml\n(.*?)```", MANUAL, re.S)[1])


def forget():
    for platform in selection.BUILT_IN:
        vars(platform).pop("backends", None)
    sys.modules.pop("acme_attn", None)
    registry.backends.cache_clear()
    selection.platforms.cache_clear()
    cache.clear()


@pytest.fixture
def install(tmp_path):
    def install(module=MODULE, entry_points=ENTRY_POINTS):
        metadata = tmp_path / "acme_attn-1.0.dist-info"
        metadata.mkdir()
        (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: acme-attn\nVersion: 1.0\n")
        (metadata / "entry_points.txt").write_text(entry_points)
        (tmp_path / "acme_attn.py").write_text(module)
        patch.syspath_prepend(tmp_path)
        forget()
        return patch

    with gpus.unchosen() as patch:
        patch.setenv("ANYATTN_DISABLE_TRITON", "1")
        yield install
    forget()


def test_the_manuals_plugin_is_chosen_patched_routed_to_and_tested(install, capsys):
    install().setenv("ACME_DEVICES", "1")
    q = torch.randn(1, 5, 2, 16)
    with aa.init():
        assert aa.current_platform().name == "acme" and not torch.backends.mha.get_fastpath_enabled()
        assert [one.name for one in aa.current_platform().backends] == ["acme", "reference"]
        assert aa.explain(q, q, q).backend == "acme"
        assert "does not support causal" in aa.explain(q, q, q, causal=True).refusals["acme"]
        torch.testing.assert_close(aa.attention(q, q, q), aa.attention(q, q, q, backend="reference"))
        assert doctor.main([]) == 0
        assert re.search(r"acme +dense +ok", capsys.readouterr().out)
    assert torch.backends.mha.get_fastpath_enabled()


MERGING = """
backend.operations = ("attention", "merge")
backend.merge = lambda outputs, lses: (outputs[0] + 7, lses[0])
"""


def test_a_plugin_merges_what_it_declares(install):
    install(MODULE + MERGING)
    out, lse = torch.zeros(3, 8), torch.zeros(3)
    for name in (None, "acme"):
        assert torch.equal(aa.merge_attention([out], [lse], backend=name)[0], out + 7)
    for other, reason in ((out.half(), "float16"), (out.clone().requires_grad_(), "training")):
        assert not aa.merge_attention([other], [lse])[0].any()
        with pytest.raises(aa.BackendError, match=reason):
            aa.merge_attention([other], [lse], backend="acme")


def test_an_absent_plugin_is_passed_over(install):
    install()
    assert aa.current_platform() in selection.BUILT_IN


@pytest.mark.parametrize("module", ["raise OSError('no libacme')", "platform = object()"])
def test_a_broken_plugin_is_a_reason_and_not_a_crash(install, module):
    install(module)
    with pytest.warns(UserWarning, match="acme.*(no libacme|must be an instance)"):
        assert aa.current_platform() in selection.BUILT_IN
    assert "cannot load" in next(info.reason for info in aa.list_backends() if info.name == "acme")


def test_two_plugins_that_are_present_need_the_variable(install):
    rival = MODULE + "\nrival = Acme()\nrival.name = 'Rival'\n"
    patch = install(rival, "[anyattn.platforms]\nacme = acme_attn:platform\nrival = acme_attn:rival\n")
    patch.setenv("ACME_DEVICES", "1")
    with pytest.raises(aa.PlatformError, match=r"several plugin platforms.*acme, Rival"):
        aa.current_platform()
    patch.setenv("ANYATTN_PLATFORM", "rival")
    assert aa.current_platform().name == "Rival"


def test_a_name_cannot_be_taken_twice(install):
    install(MODULE + "\nplatform.name = backend.name = 'cpu'\n")
    with pytest.raises(aa.PlatformError, match="'cpu' is registered twice"):
        aa.current_platform()
    with pytest.raises(ValueError, match="'cpu' is registered twice"):
        registry.backends()
