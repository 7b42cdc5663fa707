"""Trains a tiny GPT-2 with Hugging Face's Trainer. Nothing in it knows of launchlib.

pip install transformers accelerate
launchlib run --hosts 'gpu[01-02]:8' python examples/train_huggingface.py
"""

import os

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

# Each row counts upward from some start, so the next token can be learned exactly.
rows = [(start + torch.arange(16)) % 64 for start in range(256)]
model = GPT2LMHeadModel(
    GPT2Config(vocab_size=64, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
)
arguments = TrainingArguments(
    "trainer-output",
    max_steps=40,
    learning_rate=1e-2,
    save_strategy="no",
    report_to=[],
    use_cpu=torch.cuda.device_count() < int(os.environ.get("LOCAL_WORLD_SIZE", "1")),  # NCCL shares no GPU.
)
trainer = Trainer(model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in rows])
trainer.train()

checksum = sum(weight.sum().item() for weight in model.parameters())
print(f"rank {arguments.process_index} of {arguments.world_size}: weights add up to {checksum:.4f}")
torch.distributed.destroy_process_group()
