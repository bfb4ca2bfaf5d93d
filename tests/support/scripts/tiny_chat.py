"""Writes `model` and `data`, the smallest folders that `trl sft` takes."""

import json
from pathlib import Path

from tokenizers import Tokenizer, models, pre_tokenizers
from trainer import model_and_data
from transformers import PreTrainedTokenizerFast

model, rows = model_and_data()
model.config.n_positions = 64  # axolotl pads each batch to that.
type(model)(model.config).save_pretrained("model")
words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(64)}, "w0"))
words.pre_tokenizer = pre_tokenizers.Whitespace()
tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w0", pad_token="w0")
tokenizer.save_pretrained("model")
texts = (" ".join(f"w{n}" for n in row["input_ids"].tolist()) for row in rows)
Path("data").mkdir()
Path("data/train.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
