"""An ordinary Lightning script for 2 nodes with 2 processes each."""

import lightning
import torch


class Line(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, batch):
        return (self.layer(batch) - batch.sum(1, keepdim=True)).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


model = Line()
trainer = lightning.Trainer(
    accelerator="cpu",
    devices=2,
    num_nodes=2,
    strategy="ddp",
    max_epochs=1,
    logger=False,
    enable_checkpointing=False,
)
trainer.fit(model, torch.utils.data.DataLoader(torch.randn(256, 4), batch_size=8))
checksum = sum(weight.sum().item() for weight in model.parameters())
print(f"rank {trainer.global_rank} of {trainer.world_size}: weights add up to {checksum:.4f}")
