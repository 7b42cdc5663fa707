"""A Hugging Face Trainer whose loss is drawn live in a notebook, and which saves when it is asked to stop.

pip install transformers accelerate; then paste this into a cell, or run it
"""

from launchlib import Launcher, log_metrics, should_stop


def train(steps=300):
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

    class Report(TrainerCallback):
        def on_log(self, args, state, control, logs=None, **_):
            if state.is_world_process_zero:
                log_metrics(step=state.global_step, **logs)

        def on_step_end(self, args, state, control, **_):
            if should_stop():
                control.should_save = control.should_training_stop = True

    rows = [(start + torch.arange(16)) % 64 for start in range(256)]  # Each counts upward.
    config = GPT2Config(vocab_size=64, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    use_cpu = torch.distributed.get_backend() == "gloo"
    options = {"learning_rate": 1e-2, "logging_steps": 5, "disable_tqdm": True, "report_to": []}
    arguments = TrainingArguments("trainer-output", max_steps=steps, use_cpu=use_cpu, **options)
    data = [{"input_ids": row, "labels": row} for row in rows]
    trainer = Trainer(GPT2LMHeadModel(config), arguments, train_dataset=data, callbacks=[Report()])
    return trainer.train().global_step


if __name__ == "__main__":
    job = Launcher("localhost:2").start(train)  # job.request_stop() would end it with a checkpoint.
    print("steps by rank:", job.wait().values)
