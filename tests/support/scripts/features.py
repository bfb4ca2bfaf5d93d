"""Trainer features that touch checkpoints, in one process: the Hub, a search, TRL, `save_model`."""

import json
import os
import threading
from base64 import b64decode
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

uploads = {}


class Hub(BaseHTTPRequestHandler):
    """The few calls that an upload of small files makes."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        answer = {
            "url": f"{ENDPOINT}/me/model",
            "commitUrl": f"{ENDPOINT}/me/model/commit/{'0' * 40}",
            "commitOid": "0" * 40,
        }
        if "/preupload/" in self.path:
            files = json.loads(body)["files"]
            answer = {
                "files": [
                    {"path": f["path"], "uploadMode": "regular", "shouldIgnore": False}
                    for f in files
                ]
            }
        elif "/commit/" in self.path:
            for line in map(json.loads, body.splitlines()):
                if line["key"] == "file":
                    uploads[line["value"]["path"]] = len(b64decode(line["value"]["content"]))
        text = json.dumps(answer).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text)

    def log_message(self, *args):
        pass


server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
ENDPOINT = f"http://127.0.0.1:{server.server_port}"
threading.Thread(target=server.serve_forever, daemon=True).start()
os.environ.update(
    HF_ENDPOINT=ENDPOINT, HF_HUB_DISABLE_XET="1", HF_HUB_DISABLE_TELEMETRY="1", HF_TOKEN="stand-in"
)


def main():
    from common import record
    from datasets import Dataset
    from tokenizers import Tokenizer, models
    from trainer import model_and_data, run
    from transformers import PreTrainedTokenizerFast, Trainer, TrainingArguments
    from trl import SFTConfig, SFTTrainer

    run(
        "pushed",
        push_to_hub=True,
        hub_model_id="me/model",
        hub_strategy="all_checkpoints",
        hub_always_push=True,
    )

    common = {
        "use_cpu": True,
        "report_to": [],
        "max_steps": 4,
        "save_steps": 2,
        "save_total_limit": 1,
    }
    model, data = model_and_data()
    searcher = Trainer(
        model_init=lambda: model_and_data()[0],
        args=TrainingArguments("search", **common),
        train_dataset=data,
        eval_dataset=data[:4],
    )
    searcher.hyperparameter_search(
        lambda t: {"learning_rate": t.suggest_float("lr", 0.01, 0.1)}, n_trials=2, backend="optuna"
    )

    words = Tokenizer(models.WordLevel({"end": 0}, "end"))
    sft = SFTTrainer(
        model=model,
        args=SFTConfig("sft", bf16=False, **common),
        train_dataset=Dataset.from_list([{"input_ids": row["input_ids"].tolist()} for row in data]),
        processing_class=PreTrainedTokenizerFast(
            tokenizer_object=words, eos_token="end", pad_token="end"
        ),
    )
    sft.train()
    sft.save_model("final")
    reloaded = type(model).from_pretrained("sft/checkpoint-4")
    assert reloaded.lm_head.weight.equal(model.lm_head.weight)
    record(uploads=uploads, final=Path("final/model.safetensors").stat().st_size)

    def die_in_mid_write(folder, **kwargs):
        Path(folder, "model.safetensors").write_bytes(b"half")
        os.kill(os.getpid(), 9)

    sft.model.save_pretrained = die_in_mid_write
    sft.save_model("final")


main()
