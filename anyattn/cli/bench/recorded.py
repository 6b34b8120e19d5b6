"""Peers' times from an earlier run, which stand in on the same card for a peer that a run does not time.

H100 80GB HBM3, torch 2.11, Triton 3.6, cuDNN 9.19, flash-attn-4 4.0.0b43, bfloat16, seed 0; device milliseconds.
Only each workload's best forward and best forward plus backward were kept.
"""

DEVICE = "NVIDIA H100 80GB HBM3"

# cuDNN on this workload, timed in both runs, shows whether the two are comparable.
CALIBRATION = "dit-dense", "cudnn", {"forward": 0.79, "both": 3.17}

TIMES: dict[str, dict[str, dict[str, float]]] = {
    "llm-dense": {"fa4": {"forward": 1.561, "both": 6.267}},
    "dit-dense": {"fa4": {"forward": 0.746, "both": 2.832}},
    "rl-packed": {"fa4": {"forward": 2.131, "both": 8.972}},
    "softcap-256": {"fa4": {"forward": 1.017, "both": 5.099}},
    "sft-packed": {"fa4": {"forward": 0.891, "both": 3.888}},
    "sft-deterministic": {"fa4": {"forward": 1.177, "both": 5.282}},
    "vit-dense": {"cudnn": {"forward": 0.184, "both": 0.852}},
    "unet-cross": {"cudnn": {"forward": 0.100}, "fa4": {"both": 0.590}},
    "t5-bias": {"flex": {"forward": 0.162, "both": 0.655}},
    "encoder-short": {"torch-fa2": {"forward": 0.550}, "flex": {"both": 1.971}},
    "encoder-dropout": {"torch-fa2": {"forward": 0.431, "both": 1.925}},
    "window-sinks": {"fa4": {"forward": 0.733, "both": 3.061}},
    "llm-masked": {"flex": {"forward": 0.822, "both": 3.661}},
    "encoder-masked": {"flex": {"forward": 0.238, "both": 1.191}},
    "grpo-prefix": {"flex": {"forward": 3.217}, "fa4": {"both": 18.047}},
}
