"""An ordinary Trainer script. It knows nothing of launch-safe.

It fine-tunes a language model on the text of Python's built-in help, and resumes from the last
checkpoint in --output_dir if there is one. It takes every flag of `TrainingArguments`.
"""

import hashlib
import os
from dataclasses import dataclass
from pydoc_data.topics import topics

import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    GPT2Config,
    HfArgumentParser,
    Trainer,
    TrainingArguments,
    set_seed,
)
from transformers.trainer_utils import get_last_checkpoint


@dataclass
class Settings:
    model: str = "distilbert/distilgpt2"  # or "tiny": a random model that needs no download
    length: int = 32


def load(name: str, text: str) -> tuple[torch.nn.Module, list[int]]:
    if name != "tiny":
        try:
            tokens = AutoTokenizer.from_pretrained(name)(text, verbose=False)["input_ids"]
            return AutoModelForCausalLM.from_pretrained(name), tokens
        except OSError as error:
            print(f"{name} is out of reach, so this trains a tiny random model. ({error})")
    config = GPT2Config(
        vocab_size=256, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
    )
    return AutoModelForCausalLM.from_config(config), list(text.encode())


def main() -> None:
    settings, args = HfArgumentParser((Settings, TrainingArguments)).parse_args_into_dataclasses()
    text = "\n".join(topics[name] for name in sorted(topics))[:50_000]
    set_seed(args.seed)
    with args.main_process_first(desc="download"):
        model, tokens = load(settings.model, text)
    rows = torch.tensor(tokens).split(settings.length)[:-1]
    dataset = [{"input_ids": row, "labels": row} for row in rows]

    last = get_last_checkpoint(args.output_dir) if os.path.isdir(args.output_dir) else None
    if last and args.process_index == 0:
        print(f"resuming from {last}")
    trainer = Trainer(model=model, args=args, train_dataset=dataset)
    trainer.train(resume_from_checkpoint=last)
    trainer.save_model()

    if args.process_index == 0:
        digest = hashlib.sha256()
        for tensor in model.state_dict().values():
            digest.update(tensor.float().cpu().numpy().tobytes())
        step, ranks = trainer.state.global_step, args.world_size
        print(f"finished step {step} on {ranks} ranks with weights {digest.hexdigest()[:16]}")


if __name__ == "__main__":
    main()
