"""Times a training step of a 1B Llama on 8 responses of about 400 tokens to a prompt of 2,048, as GRPO draws them.

python benchmarks/shared_prefix_step.py            # needs an 80 GB GPU
python benchmarks/shared_prefix_step.py --tiny     # checks the script anywhere
"""

import argparse
import contextlib
import statistics
import time

import torch

import anyattn as aa
from anyattn.cli.bench.steps.models import IGNORED, TRAININGS
from anyattn.shims.transformers import unpad_model

CONTENDERS = {"padded sdpa": None, "share_prefixes": True, "and logits=False": False}


def batch(prompt: int, response: int, vocabulary: int, device: torch.device) -> dict[str, torch.Tensor]:
    lengths = prompt + torch.randint(response * 3 // 4, response * 5 // 4, (8, 1))
    columns = torch.arange(int(lengths.max()))
    real, ids = columns < lengths, torch.randint(1, vocabulary, (8, len(columns)))
    ids[:, :prompt] = ids[0, :prompt].clone()
    inputs = {"input_ids": ids, "attention_mask": real, "labels": ids.masked_fill(~real | (columns < prompt), IGNORED)}
    return {name: x.to(device) for name, x in inputs.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tiny", action="store_true", help="a small model and batch")
    tiny, device = parser.parse_args().tiny, aa.current_platform().device
    llama = next(training for training in TRAININGS if training.model_type == "llama")
    llama, lengths = (llama.shrunk(256), (32, 8)) if tiny else (llama, (2048, 400))
    model = llama.model(device, torch.float32 if device.type == "cpu" else torch.bfloat16)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.0, fused=True)  # so that the losses can be compared
    batches = [batch(*lengths, llama.vocabulary, device) for _ in range(3)]
    for name, logits in CONTENDERS.items():
        seconds = []
        with contextlib.nullcontext() if logits is None else unpad_model(model, logits=logits, share_prefixes=True):
            for inputs in batches * 2:  # the first pass compiles, and fills torch's caches of shapes
                start = time.perf_counter()
                loss = model(**inputs).loss
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                torch.get_device_module(device).synchronize()
                seconds.append(time.perf_counter() - start)
        print(f"{name:<18} {1e3 * statistics.mean(seconds[3:]):7.1f} ms  loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
