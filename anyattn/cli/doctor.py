"""`anyattn doctor`: what was chosen and why, and whether each backend gives right results here."""

import argparse
import importlib.metadata
import json
import os
import platform as host
import sys
import textwrap
from collections.abc import Iterable, Iterator
from typing import Any

import torch

import anyattn as aa
from anyattn.backends import registry
from anyattn.cli import self_test
from anyattn.cli.self_test import Check
from anyattn.core import autoload, profile, settings
from anyattn.dispatch import routing
from anyattn.platforms import selection
from anyattn.platforms.base import Platform

_DISTRIBUTIONS = (
    *("triton", "triton-windows", "triton-rocm", "pytorch-triton-rocm", "triton-ascend", "torch-npu"),
    *("flash-attn", "flash-attn-3", "flash-attn-4", "natten", "sageattention", "transformers", "diffusers"),
)
_OTHER_VARIABLES = (autoload.SWITCH, "ROCR_VISIBLE_DEVICES", "FLASH_ATTENTION_TRITON_AMD_ENABLE", "TRITON_INTERPRET")
_BAD = ("wrong", "failed")


def main(arguments: list[str]) -> int:
    """Exits with 1 if a setting is bad, or a self-test is wrong or raises."""
    parser = argparse.ArgumentParser(prog="anyattn doctor", description="Report the platform and test each backend.")
    parser.add_argument("--json", action="store_true", help="print the report as JSON, for a bug report")
    parser.add_argument("--no-tests", action="store_true", help="skip the self-tests, which compile kernels")
    options = parser.parse_args(arguments)
    report = _survey()
    if not options.json:
        print("\n".join(_survey_lines(report)), flush=True)
    tested = not report["errors"] and not options.no_tests
    if tested and not options.json:
        print("\nSelf-tests", flush=True)
    for check in _self_tests(report) if tested else ():
        report["self_tests"].append(check._asdict())
        if not options.json:
            print(_row(check.subject, f"{check.case:<13}{check.status:<8}{check.detail}"), flush=True)
    bad = [f"{one['subject']} ({one['case']})" for one in report["self_tests"] if one["status"] in _BAD]
    report["ok"] = not bad and not report["errors"]
    if options.json:
        print(json.dumps(report, indent=2))
    elif bad:
        print(f"\nFailed: {', '.join(bad)}.\nBan a backend with ANYATTN_BACKENDS=-name, and report the --json output.")
    elif report["errors"]:
        print("\n" + "\n".join(f"Error: {error}" for error in report["errors"]))
    elif tested:
        print("\nAll self-tests passed.")
    return 0 if report["ok"] else 1


def _survey() -> dict[str, Any]:
    """Where a setting is bad, what does not depend on it is still reported."""
    report: dict[str, Any] = {"versions": _versions(), "platform": None, "platforms": {}}
    report |= {part: [] for part in ("devices", "profiles", "patches", "backends", "self_tests", "errors")}
    report |= {"operators": {}, "variables": {}}
    names = [*settings.VARIABLES, *_OTHER_VARIABLES]
    try:
        for name, one in selection.platforms().items():
            report["platforms"][name] = selection.absence(one.absent)
            names += [*one.variables, *filter(None, [one.visible_devices_variable])]
        settings.logger()
        _describe(aa.current_platform(), report)
    except (ValueError, RuntimeError) as error:
        report["errors"].append(str(error))
    report["variables"] = {name: os.environ[name] for name in names if name in os.environ}
    return report


def _describe(platform: Platform, report: dict[str, Any]) -> None:
    report["platform"] = platform.name
    why = "ANYATTN_PLATFORM names it" if settings.read("ANYATTN_PLATFORM") else "it comes first"
    for name, reason in report["platforms"].items():
        passed_over = reason or f"present, but {platform.name} is chosen: {why}"
        report["platforms"][name] = "chosen" if selection.platforms()[name] is platform else passed_over
    report["devices"] = [platform.properties(index)._asdict() for index in range(platform.device_count())]
    devices = dict.fromkeys([platform.device, torch.device("cpu")])
    report["profiles"] = [_profile(device) for device in devices]
    report["patches"] = [{"name": patch.name, "purpose": patch.purpose} for patch in selection.patches_of(platform)]
    backends = aa.list_backends()
    report["backends"] = [info._asdict() for info in backends]
    own = {backend.name for backend in platform.backends}
    for operation in settings.FILTER_VARIABLES:
        allowed = routing.active_filter(operation)
        report["operators"][operation] = {
            info.name: info.reason or allowed.excludes(info.name) or _by_name_only(info.name, allowed, platform)
            for info in backends
            if operation in info.operations and info.name in own
        }


def _profile(device: torch.device) -> dict[str, Any]:
    path, found, problem = profile.find(device)
    if found is not None:
        state = f"{path}: {len(found.routes)} routes, {len(found.tiles)} tilings, {len(found.thresholds)} thresholds"
    elif problem is not None:
        state = f"not used: {problem}"
    elif path is None:
        state = "switched off"
    else:
        state = "\n".join([f"none at {path}; `anyattn tune` makes one", *profile.passed_over(device)])
    return {"device": str(device), "used": found is not None, "state": state, "entries": found and vars(found)}


def _by_name_only(name: str, allowed: settings.BackendFilter, platform: Platform) -> str | None:
    return None if name in allowed.allowed else registry.backends()[name].by_name_only(platform.device)


def _versions() -> dict[str, str]:
    found = {"anyattn": aa.__version__, "python": sys.version.split()[0], "system": host.platform()}
    builds = {"torch": str(torch.__version__), "CUDA": torch.version.cuda, "HIP": torch.version.hip}
    found |= {name: version for name, version in builds.items() if version}
    for name in _DISTRIBUTIONS:
        for distribution in importlib.metadata.distributions(name=name):
            found.setdefault(name, distribution.version)
    return found


def _self_tests(report: dict[str, Any]) -> Iterator[Check]:
    platform = aa.current_platform()
    device = torch.empty(0, device=platform.device).device
    # Triton's interpreter computes bfloat16 wrongly.
    dtype = torch.bfloat16 if device.type != "cpu" and platform.properties().bfloat16 else torch.float16
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        yield self_test.check_padding(device)
        yield self_test.check_sdpa(device, dtype)
        for info in report["backends"]:
            # A banned backend is left alone, so that one that crashes the process can be stepped over.
            filters = (routing.active_filter(operation) for operation in info["operations"][:1])
            if info["available"] and not any(one.excludes(info["name"]) for one in filters):
                backend = registry.backends()[info["name"]]
                on_device = backend in platform.backends
                yield from self_test.check_backend(backend, device if on_device else torch.device("cpu"), dtype)


def _row(name: str, text: str) -> str:
    return f"  {name:<18} " + textwrap.indent(text, " " * 21).lstrip()


def _section(title: str, rows: Iterable[tuple[str, str]]) -> list[str]:
    return ["", title, *([_row(*row) for row in rows] or ["  none"])]


def _device_text(device: dict[str, Any]) -> str:
    facts = [device["name"], device["architecture"]]
    forms = {"compute_units": "{} compute units", "warp_size": "warps of {}", "shared_memory": "{} B of shared memory"}
    facts += [f"{device['memory'] / 2**30:.1f} GiB"] if device["memory"] else []
    facts += [form.format(device[field]) for field, form in forms.items() if device[field]]
    return ", ".join([*facts, "bfloat16" if device["bfloat16"] else "no bfloat16"])


def _survey_lines(report: dict[str, Any]) -> list[str]:
    usable = {name: [one for one, why in each.items() if not why] for name, each in report["operators"].items()}
    return [
        *_section("Versions", report["versions"].items())[1:],
        *_section("Platforms", ((name, reason or "present") for name, reason in report["platforms"].items())),
        *_section("Devices", ((str(index), _device_text(one)) for index, one in enumerate(report["devices"]))),
        *_section("Profiles", ((one["device"], one["state"]) for one in report["profiles"])),
        *_section("Patches", ((patch["name"], patch["purpose"]) for patch in report["patches"])),
        *_section("Backends", ((info["name"], info["reason"] or "available") for info in report["backends"])),
        *_section("Operators", ((name, ", ".join(names) or "no backend is allowed") for name, names in usable.items())),
        *_section("Variables", ((name, repr(value)) for name, value in report["variables"].items())),
    ]
