"""Tiny models of several families, each trained, resumed and loaded as its best checkpoint.

families.py NAME=JSON...  Start it with --resume or --max_restarts. Each runs `run` with those keywords.
"""

import functools
import json
import os
import shutil
import sys

import torch
import transformers
from common import record
from safetensors.torch import load_file, save_file
from trainer import Planted, Watch, digest, evaluating
from transformers import AutoConfig, TrainerCallback, TrainingArguments, set_seed

LAYERS = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
LAYERS["num_attention_heads"] = 2
TEXT = {**LAYERS, "vocab_size": 32, "num_key_value_heads": 2, "pad_token_id": 0}
EXPERTS = {**TEXT, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
# By model type: the class and its config. Twelve experts, since "10" sorts before "2".
FAMILIES = {
    "llama": ("LlamaForCausalLM", TEXT),
    "gpt_neox": ("GPTNeoXForCausalLM", TEXT),
    "bert": ("BertForMaskedLM", TEXT),
    "mixtral": ("MixtralForCausalLM", {**TEXT, "num_local_experts": 12}),
    "qwen2_moe": (
        "Qwen2MoeForCausalLM",
        {**EXPERTS, "num_experts": 3, "shared_expert_intermediate_size": 8},
    ),
    "qwen3_moe": ("Qwen3MoeForCausalLM", {**EXPERTS, "num_experts": 3}),
    "granitemoe": ("GraniteMoeForCausalLM", {**TEXT, "num_local_experts": 3}),
    "llava": (
        "LlavaForConditionalGeneration",
        {
            "text_config": {"model_type": "llama", **TEXT},
            "vision_config": {**LAYERS, "image_size": 4, "patch_size": 2},
            "image_token_index": 31,
        },
    ),
}


def save_base(folder, family, tied, old_names):
    name, settings = FAMILIES[family]
    set_seed(0)
    config = AutoConfig.for_model(family, tie_word_embeddings=tied, **settings)
    getattr(transformers, name)(config).save_pretrained(folder)
    if old_names:  # as the first BERT checkpoints have them
        path, weights = f"{folder}/model.safetensors", {}
        for key, weight in load_file(path).items():
            old = key.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")
            weights[old] = weight.clone()
        save_file(weights, path, {"format": "pt"})


class Digests(TrainerCallback):
    def __init__(self):
        self.at_step = {}

    def on_step_end(self, args, state, control, model, **kwargs):
        self.at_step[state.global_step] = digest(model)


class Completing(Planted):
    """Saves and loads the weights that PEFT leaves out."""

    def _save(self, output_dir=None, state_dict=None):
        super()._save(output_dir, state_dict)
        torch.save(self.model.state_dict(), f"{output_dir}/rest.pt")

    def _load_from_checkpoint(self, folder, model=None):
        super()._load_from_checkpoint(folder, model)
        rest = torch.load(f"{folder}/rest.pt")
        for name, weight in self.model.named_parameters():
            weight.data.copy_(rest[name])


def run(
    name,
    family,
    tied=False,
    shards=False,
    fresh=False,
    old_names=False,
    own_names=False,
    compiled=False,
    lora=None,
    unfrozen=None,
    completing=False,
    crash=False,
):
    """`fresh`: not from `from_pretrained`. `unfrozen`: trained beside the adapter, and not in it."""
    save_base(f"{name}/base", family, tied, old_names)
    rows = torch.randint(1, 31, (32, 8))
    data = [{"input_ids": row, "labels": row} for row in rows]

    def train(folder, resume=None, best=None):
        set_seed(1)
        model = getattr(transformers, FAMILIES[family][0]).from_pretrained(f"{name}/base")
        model = type(model)(model.config) if fresh else model
        if shards or own_names:
            how = {"max_shard_size": 2000} if shards else {"save_original_format": False}
            model.save_pretrained = functools.partial(model.save_pretrained, **how)
        if lora:
            from peft import LoraConfig, get_peft_model

            model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", **lora))
        for key, weight in model.named_parameters():
            if unfrozen and unfrozen in key:
                weight.requires_grad_()
        args = TrainingArguments(
            f"{name}/{folder}",
            use_cpu=True,
            report_to=[],
            disable_tqdm=True,
            max_steps=4,
            save_steps=2,
            learning_rate=1e-2,
            lr_scheduler_type="constant",
            remove_unused_columns=False,
            **(evaluating() if best else {}),
        )
        watch, digests = Watch(None), Digests()
        trainer = (Completing if completing else Planted)(
            model=torch.compile(model, backend="eager") if compiled else model,
            args=args,
            train_dataset=data,
            eval_dataset=data,
            callbacks=[watch, digests],
        )
        trainer.best = best
        if crash and os.environ["LAUNCH_SAFE_ATTEMPT"] == "0":
            trainer.fault = [0, 4, "kill"]
        try:
            trainer.train(resume_from_checkpoint=resume)
        except OSError as error:
            return {"error": str(error), "from": watch.first}
        return {"weights": digest(model), "from": watch.first, "at_step": digests.at_step}

    if crash:  # In the first attempt, after one checkpoint.
        return train("out")
    results = {"unbroken": train("unbroken", best=2)}
    shutil.copytree(f"{name}/unbroken/checkpoint-2", f"{name}/ours/checkpoint-2")
    results["ours"] = train("ours")
    results["named"] = train("named", resume=f"{name}/unbroken/checkpoint-2")
    return results


if __name__ == "__main__":
    runs = (word.partition("=") for word in sys.argv[1:])
    record(**{name: run(name, **json.loads(text)) for name, _, text in runs})
