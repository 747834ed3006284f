"""Trains a tiny, randomly initialised Hugging Face Llama under torchrun, with the model's own tensor parallel plan."""

import argparse
import tempfile

import torch
import torch.distributed as dist
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.distributed import DistributedConfig

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=5)
parser.add_argument("--dtypes", default="float32")
parser.add_argument("--mistake", choices=["swapped-heads"])
options = parser.parse_args()

torch.manual_seed(0)
sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
with tempfile.TemporaryDirectory() as folder:
    LlamaForCausalLM(LlamaConfig(vocab_size=128, num_hidden_layers=2, **sizes)).save_pretrained(folder)
    dist.init_process_group("gloo")  # After saving, which only the first rank of a group does.
    parallel = DistributedConfig(tp_size=dist.get_world_size())
    model = LlamaForCausalLM.from_pretrained(folder, dtype=getattr(torch, options.dtypes), distributed_config=parallel)
if options.mistake:  # Meant to swap the first half of all the heads with the second, but each rank has only its own.
    model.model.layers[1].self_attn.q_proj.register_forward_hook(lambda _, __, q: q.roll(q.shape[-1] // 2, -1))
optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
for _ in range(options.steps):
    words = torch.randint(128, (4, 32))
    model(input_ids=words, labels=words).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
