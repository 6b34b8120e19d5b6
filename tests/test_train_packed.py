"""The packed training example learns, and its two runs agree."""

import runpy

import pytest

from tests.harness import DEVICE
from tests.pages import ROOT


@pytest.fixture
def main(monkeypatch):
    main = runpy.run_path(str(ROOT / "examples" / "train_packed.py"))["main"]
    tiny = main.__globals__["Size"](128, 1, heads=2, kv_heads=1, batch=4, longest=96, steps=8, learning_rate=3e-3)
    main.__globals__.update(CPU=tiny, ACCELERATOR=tiny)
    monkeypatch.setattr("sys.argv", ["train_packed.py"])
    return main


def test_it_fails_if_the_packed_attention_is_wrong(main, monkeypatch):
    monkeypatch.setattr("anyattn.attention", lambda q, k, v, **options: -q)
    with pytest.raises(SystemExit, match="more than rounding"):
        main()


def test_the_two_loss_curves_agree_and_fall(main, capsys):
    main()
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    first, last = ([float(loss) for loss in line[1:]] for line in lines if line[:1] in (["1"], ["8"]))
    assert last[1] == pytest.approx(last[0], rel=1e-4 if DEVICE.type == "cpu" else 1e-2)
    assert last[1] < 0.8 * first[1]
