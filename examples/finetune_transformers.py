"""Fine-tunes a pretrained causal language model on padded batches with transformers' own Trainer.

python examples/finetune_transformers.py                       # on the Python manual that ships with Python
python examples/finetune_transformers.py --text notes.txt --output tuned

Each paragraph is a row, padded to the batch's longest. One call of `unpad_model` makes the model skip that padding, and
nothing else changes. It needs the transformers and accelerate packages.
"""

import argparse
import random
import re
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForSeq2Seq, Trainer, TrainingArguments

import anyattn as aa
from anyattn.shims.transformers import unpad_model


def paragraphs(path: Path | None) -> list[str]:
    """Shuffled, and each only once, so that none is both trained on and held out."""
    text = "\n\n".join(topics.values()) if path is None else path.read_text(encoding="utf-8")
    found = sorted({part.strip() for part in re.split(r"\n\s*\n", text)} - {""})
    random.Random(0).shuffle(found)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    parser.add_argument("--text", type=Path, help="a UTF-8 file, with blank lines between documents")
    parser.add_argument("--output", type=Path, help="a folder to save the tuned model in")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--documents", type=int, default=8, help="in each step")
    parser.add_argument("--max-length", type=int, default=128, help="of a document, in tokens")
    parser.add_argument("--learning-rate", type=float, default=1e-4)
    args = parser.parse_args()
    texts = paragraphs(args.text)
    if len(texts) < 2:
        parser.error(f"--text needs at least two paragraphs, got {len(texts)}")

    on_cpu = aa.current_platform().device.type == "cpu"
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    print(unpad_model(model, logits=False))
    tokenizer = AutoTokenizer.from_pretrained(args.model, padding_side="right")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    encoded = tokenizer(texts, truncation=True, max_length=args.max_length - 1)["input_ids"]
    documents = [{name: [*ids, tokenizer.eos_token_id] for name in ("input_ids", "labels")} for ids in encoded]
    held_out = min(2 * args.documents, len(documents) // 2)

    with tempfile.TemporaryDirectory() as scratch:
        settings = TrainingArguments(
            scratch,
            max_steps=args.steps,
            per_device_train_batch_size=args.documents,
            per_device_eval_batch_size=args.documents,
            learning_rate=args.learning_rate,
            bf16=not on_cpu,
            use_cpu=on_cpu,
            logging_steps=5,
            save_strategy="no",
            prediction_loss_only=True,
            report_to="none",
        )
        trainer = Trainer(
            model,
            settings,
            data_collator=DataCollatorForSeq2Seq(tokenizer),
            train_dataset=documents[held_out:],
            eval_dataset=documents[:held_out],
            processing_class=tokenizer,
        )
        before = trainer.evaluate()["eval_loss"]
        trainer.train()
        print(f"held-out loss: {before:.3f} -> {trainer.evaluate()['eval_loss']:.3f}")
        if args.output:
            trainer.save_model(str(args.output))


if __name__ == "__main__":
    main()
