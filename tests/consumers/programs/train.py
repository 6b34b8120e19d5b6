"""Trainers take a few steps on small pretrained models. Nothing here knows of anyattn.

For each, it prints the losses, the gradients' norms, and how many tokens the first layer's MLP trained on.
"""

import json
import sys
import tempfile

import datasets
import peft
import sentence_transformers as st
import torch
import transformers
import trl

DECODER, ENCODER = "distilbert/distilgpt2", "sentence-transformers/all-MiniLM-L6-v2"
SENTENCE = "the river ran past an old mill and under three stone bridges before it reached a grey sea"
WORDS = SENTENCE.split()


def text(row, longest=64):
    """One row in four is long, so most of a batch is padding."""
    length = longest if row % 4 == 0 else 3 + row
    return " ".join(WORDS[(row + step * (row + 1)) % len(WORDS)] for step in range(length))


def table(**columns):
    return datasets.Dataset.from_dict({name: [make(row) for row in range(12)] for name, make in columns.items()})


def settings(kind, folder, **options):
    steps = {"max_steps": 3, "per_device_train_batch_size": 4, "learning_rate": 1e-4, "logging_steps": 1}
    quiet = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True}
    return kind(folder, use_cpu=True, bf16=False, **steps, **quiet, **options)


def without_dropout(name):
    """Dropout draws by position in the tensor, so a run that skips padding would drop other values."""
    config = transformers.AutoConfig.from_pretrained(name)
    return {key: 0.0 for key, value in config.to_dict().items() if "drop" in key and isinstance(value, float)}


def stock(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(ENCODER)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(ENCODER, **without_dropout(ENCODER))
    rows = table(text=text, label=lambda row: row % 2).map(lambda row: tokenizer(row["text"]))
    arguments = settings(transformers.TrainingArguments, folder)
    return transformers.Trainer(model, arguments, train_dataset=rows, processing_class=tokenizer)


def sft(folder):
    """The trainer loads the model itself, and checkpoints its layers by default."""
    arguments = settings(trl.SFTConfig, folder, model_init_kwargs=without_dropout(DECODER))
    return trl.SFTTrainer(DECODER, arguments, train_dataset=table(text=text))


def dpo(folder):
    answers = {"chosen": lambda row: " " + text(row, 40), "rejected": lambda row: " " + text(row + 1, 9)}
    rows = table(prompt=lambda row: text(row, 24), **answers)
    adapter = peft.LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True, task_type="CAUSAL_LM")
    return trl.DPOTrainer(DECODER, args=settings(trl.DPOConfig, folder), train_dataset=rows, peft_config=adapter)


def grpo(folder):
    """The prompts are padded on the left, and each has two sampled completions."""

    def vowels(completions, **_):
        return [sum(map(completion.count, "aeiou")) / 10 for completion in completions]

    options = {"num_generations": 2, "max_completion_length": 6, "model_init_kwargs": without_dropout(DECODER)}
    arguments, rows = settings(trl.GRPOConfig, folder, **options), table(prompt=lambda row: text(row, 24))
    return trl.GRPOTrainer(DECODER, vowels, arguments, train_dataset=rows)


def embeddings(folder):
    model = st.SentenceTransformer(ENCODER, config_kwargs=without_dropout(ENCODER))
    loss = st.sentence_transformer.losses.MultipleNegativesRankingLoss(model)
    rows = table(anchor=text, positive=lambda row: text(row + 4))
    return st.SentenceTransformerTrainer(
        model, settings(st.SentenceTransformerTrainingArguments, folder), rows, loss=loss
    )


def train(build):
    transformers.set_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        trainer, tokens = build(folder), []
        mlp = next(one for name, one in trainer.model.named_modules() if name.endswith(("c_fc", "intermediate.dense")))
        mlp.register_forward_hook(lambda module, inputs, out: tokens.append(out.shape[:-1].numel() * out.requires_grad))
        trainer.train()
    logs = [log for log in trainer.state.log_history if "loss" in log]
    return {name: [float(log[name]) for log in logs] for name in ("loss", "grad_norm")} | {"tokens": sum(tokens)}


if __name__ == "__main__":
    torch.set_num_threads(1)
    chosen = [build for build in (stock, sft, dpo, grpo, embeddings) if build.__name__ in sys.argv or not sys.argv[1:]]
    print(json.dumps({build.__name__: train(build) for build in chosen}))
