"""`anyattn run`, in real processes, and the verl shim."""

import importlib
import json
import os
import signal
import subprocess
import sys
import textwrap
import types
from importlib.machinery import ModuleSpec
from pathlib import Path
from unittest import mock

import pytest
import torch

import anyattn as aa
from anyattn.cli import run

ROOT = Path(__file__).parents[2]


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text))


def launch(*arguments, **variables):
    command = [sys.executable, "-m", "anyattn", "run", *map(str, arguments)]
    environment = {**os.environ, **{name: str(value) for name, value in variables.items()}}
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, input="typed")


def succeeds(*arguments, options=(), **variables):
    """What `launch` would start, without the launcher's own import of torch."""
    with mock.patch.dict(os.environ, {name: str(value) for name, value in variables.items()}):
        command, environment = run._command([*map(str, arguments)]), run._environment(*options)
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_program_runs_as_under_python(tmp_path):
    program = """
        import json, sys, sitecustomize
        print(json.dumps([__name__, sys.argv[1:], sys.stdin.read(), sitecustomize.MINE, "torch" in sys.modules]))
        sys.exit(7)
    """
    write(tmp_path, {"my program.py": program, "site/sitecustomize.py": "MINE = 'kept'"})
    arguments = ["-h", "--", "", "a b", "$HOME; *", "-m", "-I", "é"]
    done = launch(tmp_path / "my program.py", *arguments, PYTHONPATH=tmp_path / "site")
    assert done.returncode == 7, done.stderr
    assert json.loads(done.stdout) == ["__main__", arguments, "typed", "kept", False]


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
def test_death_by_a_signal_passes_through():
    assert launch("-u", "-c", "import os; os.kill(os.getpid(), 15)").returncode == -signal.SIGTERM


def test_children_get_the_router_and_the_shim_whatever_they_import_first(tmp_path):
    child = """
        import importlib, sys
        importlib.import_module(sys.argv[1])
        import torch, flash_attn
        from anyattn.shims import flash_attn as shim
        assert torch.nn.functional.scaled_dot_product_attention.__module__ == "anyattn.ops.sdpa.patch"
        assert flash_attn.__anyattn__ and flash_attn.flash_attn_func is shim.flash_attn_func
        assert not torch.cuda.is_initialized()
        print("served")
    """
    parent = """
        import subprocess, sys
        for first in ("torch.nn", "anyattn", "flash_attn.bert_padding"):
            subprocess.run([sys.executable, "-m", "child", first], check=True, cwd="/")
    """
    write(tmp_path, {"child.py": child, "parent.py": parent})
    assert succeeds("-m", "parent", PYTHONPATH=tmp_path).split() == ["served"] * 3


def test_the_stand_in_has_metadata_and_hides_no_fa4(tmp_path):
    program = """
        import importlib.metadata as metadata, importlib.util, pickle
        assert metadata.version("flash_attn") == metadata.version("Flash-Attn") == "2.8.3"
        assert set(metadata.packages_distributions()["flash_attn"]) >= {"flash-attn", "flash-attn-4"}
        assert not list(metadata.distributions(name="flash-attn", path=["nowhere"]))

        from flash_attn.cute import FOUR
        from flash_attn.flash_attn_interface import _get_block_size_n, _wrapped_flash_attn_backward
        from flash_attn.layers.rotary import apply_rotary_emb
        from flash_attn.losses.cross_entropy import CrossEntropyLoss
        from flash_attn.ops.triton.cross_entropy import cross_entropy_loss
        from flash_attn.ops.triton.rotary import apply_rotary
        import flash_attn, anyattn
        assert flash_attn.__version__ == "2.8.3" and flash_attn.layers.__name__ == "flash_attn.layers"
        assert pickle.loads(pickle.dumps(flash_attn.flash_attn_func)) is flash_attn.flash_attn_func
        assert importlib.util.find_spec("flash_attn.no_such_module") is None
        assert not next(one for one in anyattn.list_backends() if one.name == "flash2").available
        print(FOUR)
    """
    installed = {
        "flash_attn/cute/__init__.py": "FOUR = 4",
        "flash_attn_4-4.0.dist-info/METADATA": "Name: flash-attn-4\nVersion: 4.0\n",
        "flash_attn_4-4.0.dist-info/top_level.txt": "flash_attn\n",
    }
    write(tmp_path, {"program.py": program, **installed})
    assert succeeds(tmp_path / "program.py") == "4\n"


def test_a_real_flash_attn_is_replaced_only_under_run(tmp_path):
    program = "import anyattn, anyattn.shims.flash_attn, flash_attn; print(flash_attn.__version__)"
    write(tmp_path, {"flash_attn/__init__.py": "__version__ = 'real'"})
    assert succeeds("-c", program, PYTHONPATH=tmp_path) == "2.8.3\n"
    plain = subprocess.check_output(
        [sys.executable, "-c", program], cwd=ROOT, env={**os.environ, "PYTHONPATH": str(tmp_path)}, text=True
    )
    assert plain == "real\n"


def test_a_command_such_as_torchrun_is_run_itself():
    assert run._command(["python", "-V"])[1:] == ["-V"]
    assert run._command(["--", "train.py", "python"]) == [sys.executable, "train.py", "python"]


@pytest.mark.skipif(os.name != "posix", reason="needs executable scripts")
def test_scripts_with_no_first_line_or_a_wrong_one(tmp_path, capsys):
    write(tmp_path, {"train": "import sys; print(sys.argv[1])", "job": 'echo "$1"', "lost": "#!/no/python\n"})
    for name in ("train", "job", "lost"):
        (tmp_path / name).chmod(0o755)
    write(tmp_path, {"plain.sh": 'echo "$1"'})
    assert [succeeds(tmp_path / name, "a b") for name in ("train", "job", "plain.sh")] == ["a b\n"] * 3
    assert run.main([str(tmp_path / "lost")]) == 126
    assert "lost: the interpreter on its first line does not exist" in capsys.readouterr().err


def test_code_that_wants_the_compiled_extension_is_told_the_truth(tmp_path):
    probes = """
        import importlib.metadata, importlib.util
        found = importlib.util.find_spec("flash_attn"), list(importlib.metadata.distributions(name="flash-attn"))
    """
    wanting = "if found[0]:\n    from flash_attn.flash_attn_interface import flash_attn_gpu as extension"
    write(tmp_path, {"content.py": probes, "wanting.py": textwrap.dedent(probes) + wanting})
    program = "import flash_attn, wanting, content; print([*map(bool, wanting.found + content.found)])"
    assert succeeds("-c", program, PYTHONPATH=tmp_path) == "[False, False, True, True]\n"

    write(tmp_path, {"flash_attn/__init__.py": "", "flash_attn/flash_attn_interface.py": "flash_attn_gpu = 'real'"})
    program = "import wanting, flash_attn; print(wanting.extension, flash_attn.__anyattn__, hasattr(flash_attn, 'x'))"
    assert succeeds("-c", program, PYTHONPATH=tmp_path) == "real True False\n"


def test_only_a_program_that_would_fail_gets_fa3_and_only_one_that_asks_gets_xformers(tmp_path):
    program = """
        import importlib.util
        try:
            import flash_attn_interface
        except ImportError:
            print("fell back")
        assert importlib.util.find_spec("flash_attn_interface") and not importlib.util.find_spec("xformers")
        from flash_attn_interface import flash_attn_func
        from torch.nn.attention.varlen import AuxRequest, varlen_attn
        print(flash_attn_func.__module__, varlen_attn.__module__)
    """
    write(tmp_path, {"program.py": program, "real/flash_attn_interface.py": "REAL = 3"})
    assert succeeds(tmp_path / "program.py") == "fell back\nanyattn.shims.flash_attn_interface anyattn.shims.varlen\n"
    assert succeeds("-c", "from flash_attn_interface import REAL", PYTHONPATH=tmp_path / "real") == ""


def test_nested_runs_keep_their_options(monkeypatch):
    monkeypatch.setenv("ANYATTN_RUN", run._environment("--XFormers")["ANYATTN_RUN"])
    assert run._environment("--share_prefixes")["ANYATTN_RUN"] == "share-prefixes,xformers"


def test_nested_runs_do_not_grow_the_path(monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    first = run._environment()["PYTHONPATH"]
    assert os.pathsep not in first  # an empty entry would mean the working directory
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(["mine", first]))
    assert run._environment()["PYTHONPATH"].split(os.pathsep) == [first, "mine"]


def test_the_platforms_variables_are_set(monkeypatch):
    monkeypatch.setattr(run, "launch_environment", lambda: {"FOR_THE_PLATFORM": "1"})
    assert run._environment()["FOR_THE_PLATFORM"] == "1"


@pytest.mark.parametrize(
    ("arguments", "platform", "words"),
    [
        ([], "", "name a program"),
        (["-W", "ignore", "-uI", "train.py"], "", "-uI would keep anyattn from loading"),
        (["python", "-I", "train.py"], "", "-I would keep anyattn from loading"),
        (["env", "A=1", "/opt/python3.12", "-sE", "-m", "train"], "", "-sE would keep anyattn from loading"),
        (["--unpda", "train.py"], "", "there is no option --unpda"),
        (["--unpad"], "", "name a program"),
        (["train.py"], "abacus", "ANYATTN_PLATFORM is 'abacus'"),
    ],
)
def test_bad_launches(arguments, platform, words, monkeypatch, capsys):
    monkeypatch.setenv("ANYATTN_PLATFORM", platform)
    monkeypatch.delattr(os, "execve")
    assert run.main(arguments) == 2
    assert words in capsys.readouterr().err


TRANSFORMERS = """
    import copy, sys, torch, transformers
    from unittest import mock
    from transformers import modeling_flash_attention_utils as utilities
    from transformers.utils import import_utils

    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    config = transformers.MistralConfig(
        vocab_size=99, hidden_size=256, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4,
        num_key_value_heads=2, sliding_window=None, initializer_range=0.1,
    )

    def build(name):
        torch.manual_seed(0)
        made = transformers.AutoModelForCausalLM.from_config(
            copy.deepcopy(config), attn_implementation=name if device == "cuda" else "eager", dtype=torch.bfloat16
        )
        made.config._attn_implementation = name
        return made.to(device)

    with mock.patch.object(import_utils, "is_torch_cuda_available"), mock.patch("torch.cuda.is_available"):
        with mock.patch("torch.version.cuda", "12"):  # transformers offers flash attention only beside a GPU
            assert import_utils.is_flash_attn_2_available()
            utilities.lazy_import_flash_attention("flash_attention_2")  # as loading a model on it does
    models = build("flash_attention_2"), build("eager").float(), build("eager")
    ids = torch.randint(99, (2, 24), device=device)
    mask = torch.arange(24, device=device) >= torch.tensor([[0], [7]], device=device)
    packed = torch.cat([torch.arange(10), torch.arange(14)])[None].to(device)
    for inputs, real in (
        ({"input_ids": ids}, ...),
        ({"input_ids": ids, "attention_mask": mask.long()}, mask),
        ({"input_ids": ids[:1], "position_ids": packed}, ...),
    ):
        results = []
        for model in models:
            logits = model(**inputs, use_cache=False).logits[real].float()
            weight = model.model.layers[0].self_attn.k_proj.weight
            results.append((logits, torch.autograd.grad(logits.square().sum(), weight)[0].float()))
        for ours, exact, plain in zip(*results):
            assert (ours - exact).norm() <= 2 * (plain - exact).norm() < 0.2 * exact.norm()
    print(utilities._flash_varlen_fn.__module__)
"""


def test_transformers_takes_the_shim_for_flash_attention_2():
    pytest.importorskip("transformers")
    assert succeeds("-c", textwrap.dedent(TRANSFORMERS)).strip() == "anyattn.shims.flash_attn.flash_attn_interface"


@pytest.mark.parametrize("first", ["transformers.models.llama.modeling_llama", "anyattn.shims.transformers"])
def test_transformers_knows_anyattn_by_name(first):
    pytest.importorskip("transformers")
    program = f"""
        import {first}, torch, transformers
        sizes = dict(vocab_size=9, hidden_size=32, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2)
        model = transformers.AutoModel.from_config(transformers.LlamaConfig(**sizes), attn_implementation="anyattn")
        model(torch.ones(1, 3).long())
        print(torch.nn.functional.scaled_dot_product_attention.__module__)
    """
    assert succeeds("-c", textwrap.dedent(program)) == "anyattn.ops.sdpa.patch\n"


def test_unpad_reaches_each_whole_model_in_a_child_once(tmp_path):
    pytest.importorskip("transformers")
    child = """
        import sys, torch, transformers as hf
        sizes = dict(vocab_size=9, hidden_size=32, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2)
        built = hf.LlamaForCausalLM(hf.LlamaConfig(**sizes))
        built.save_pretrained(sys.argv[1])
        loaded, _ = hf.AutoModelForCausalLM.from_pretrained(sys.argv[1], output_loading_info=True)
        mask = (torch.arange(400) < torch.tensor([[400], [10], [20], [30]])).long()
        for model in (built, loaded, hf.AutoModel.from_config(hf.LlamaConfig(**sizes))):
            tokens = []
            model.base_model.layers[0].mlp.register_forward_hook(lambda *call: tokens.append(call[2][..., 0].numel()))
            model.train()(mask, mask, use_cache=False)
            print(tokens[-1])
    """
    write(tmp_path, {"child.py": child})
    parent = "import subprocess, sys; sys.exit(subprocess.call([sys.executable, *sys.argv[1:]]))"
    done = launch("--unpad", "-c", parent, tmp_path / "child.py", tmp_path / "saved", CUDA_VISIBLE_DEVICES="")
    assert done.stdout.split() == ["460"] * 3, done.stderr
    reported = [line.split(": ")[1:] for line in done.stderr.splitlines() if line.startswith("anyattn run: ")]
    assert reported == [[f"Llama{kind}", "1 of 1 layers skip the padding"] for kind in [*["ForCausalLM"] * 2, "Model"]]
    assert "anyattn" not in (tmp_path / "saved" / "config.json").read_text()


@pytest.mark.skipif(torch.__version__ < "2.13", reason="older versions may refuse it without anyattn too")
def test_compiled_code_may_still_ask_what_is_installed():
    program = """
        import importlib.util, torch
        scaled = lambda x: x * (2 if importlib.util.find_spec("einops") else 1)
        print(torch.compile(scaled, fullgraph=True, backend="eager")(torch.ones(())).item())
    """
    assert succeeds("-c", textwrap.dedent(program)) == "2.0\n"


def test_diffusers_takes_the_shim_for_xformers():
    pytest.importorskip("diffusers")
    program = """
        import torch, xformers
        from diffusers.models.attention_dispatch import dispatch_attention_fn as attend
        from diffusers.models.attention_processor import Attention, XFormersAttnProcessor

        q, k, v = torch.randn(3, 2, 16, 2, 8)
        mask = torch.arange(16) < torch.tensor([[9], [16]])
        for options in ({"is_causal": True}, {"attn_mask": mask}):
            torch.testing.assert_close(*(attend(q, k, v, backend=name, **options) for name in ("xformers", "native")))
        layer, x, text = Attention(32, 24, heads=4, dim_head=8), torch.randn(2, 5, 32), torch.randn(2, 16, 24)
        wanted = layer(x, text, bias := -1e4 * ~mask[:, None])
        layer.set_processor(XFormersAttnProcessor())
        torch.testing.assert_close(layer(x, text, bias), wanted)
        print(xformers.ops.fmha.attn_bias.BlockDiagonalMask.__module__)
    """
    assert succeeds("-c", textwrap.dedent(program), options=["--xformers"]).startswith("anyattn.shims")


def test_diffusers_takes_the_shim_for_its_flash_backends():
    pytest.importorskip("diffusers")
    program = """
        import torch
        from diffusers.models import attention_dispatch as dispatch

        q, k, v = torch.randn(3, 2, 16, 2, 8).half()
        wanted = dispatch.dispatch_attention_fn(q, k, v, backend="native")
        for name in ("flash", "flash_varlen"):
            torch.testing.assert_close(dispatch.dispatch_attention_fn(q, k, v, backend=name), wanted, atol=2e-3, rtol=0)
        print(dispatch._wrapped_flash_attn_forward.__module__)
    """
    assert succeeds("-c", textwrap.dedent(program)).startswith("anyattn.shims")


def test_one_import_replaces_verls_functions(monkeypatch):
    verl, utilities = types.ModuleType("verl"), types.ModuleType("verl.utils.attention_utils")
    verl.__spec__ = ModuleSpec("verl", None, origin="verl/__init__.py")
    for module in (verl, utilities):
        monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.delitem(sys.modules, "anyattn.shims.verl", raising=False)
    with pytest.raises(ImportError, match="_get_attention_functions"):
        importlib.import_module("anyattn.shims.verl")
    utilities._get_attention_functions = None
    importlib.import_module("anyattn.shims.verl")
    assert utilities._get_attention_functions() == (aa.index_first_axis, aa.pad_input, aa.rearrange, aa.unpad_input)


@pytest.mark.parametrize("has_operator", [False, True])
def test_verl_keeps_its_fused_loss_on_ascend(monkeypatch, has_operator):
    names = "verl", "verl.utils.attention_utils", "verl.utils.torch_functional"
    verl, utilities, functional = modules = [*map(types.ModuleType, names)]
    verl.__spec__, utilities._get_attention_functions = ModuleSpec("verl", None, origin="verl/__init__.py"), None
    functional.FLAH_ATTN_CROSS_ENTROPY_LOSS_AVAILABLE, functional.NPU_CROSS_ENTROPY_LOSS_AVAILABLE = True, has_operator
    for module in modules:
        monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.setattr("torch.npu", object(), raising=False)
    monkeypatch.delitem(sys.modules, "anyattn.shims.verl", raising=False)
    importlib.import_module("anyattn.shims.verl")
    assert has_operator != functional.FLAH_ATTN_CROSS_ENTROPY_LOSS_AVAILABLE
