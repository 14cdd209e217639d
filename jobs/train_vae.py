"""Train a small SMILES VAE with Ray Train, from bucketed batches with word dropout.

raypack vocab configs/smiles_vae.yaml
python jobs/train_vae.py configs/smiles_vae.yaml
"""

import tempfile
from pathlib import Path
from typing import Any

import ray.train
import torch
from launch import Data, Training, launch, vocab_size
from ray.train.torch import get_device, prepare_model
from torch import Tensor, nn

import raypack


class Settings(Training):
    hidden: int = 64
    latent: int = 16
    kl_weight: float = 0.1


class Vae(nn.Module):
    def __init__(self, vocabulary: int, hidden: int, latent: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(vocabulary, hidden)
        self.encoder = nn.GRU(hidden, hidden, batch_first=True)
        self.posterior = nn.Linear(hidden, 2 * latent)
        self.start = nn.Linear(latent, hidden)
        self.decoder = nn.GRU(hidden, hidden, batch_first=True)
        self.predict = nn.Linear(hidden, vocabulary)

    def forward(self, clean: Tensor, noised: Tensor, targets: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """The summed reconstruction loss and KL divergence. Filler rows, of length 0, add nothing to either."""
        # Rows come longest first, as a packed sequence needs them.
        packed = nn.utils.rnn.pack_padded_sequence(self.embed(clean), lengths.clamp(min=1).cpu(), batch_first=True)
        mean, log_variance = self.posterior(self.encoder(packed)[1][0]).chunk(2, dim=1)
        code = mean + torch.randn_like(mean) * (log_variance / 2).exp()
        logits = self.predict(self.decoder(self.embed(noised), self.start(code).tanh()[None])[0])
        divergence = (mean**2 + log_variance.exp() - log_variance - 1).sum(dim=1) / 2
        reconstruction = nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum")
        return reconstruction, (divergence * (lengths > 0)).sum()


def train_loop(data: Data, settings: Settings) -> None:
    loader = raypack.Loader(data)  # one bucketed batch for each rank in a step
    bare = Vae(vocab_size(loader), settings.hidden, settings.latent)
    model = prepare_model(bare)
    optimizer = torch.optim.Adam(model.parameters(), lr=settings.learning_rate)
    metrics: dict[str, Any] = {}
    for epoch in range(settings.epochs):
        total, tokens = torch.zeros((), device=get_device()), 0
        for batch in loader:
            inputs = batch["input_ids"], batch["noised_input_ids"], batch["shift_labels"]
            reconstruction, divergence = model(*inputs, batch["attention_mask"].sum(dim=1))
            # DDP averages over ranks; this makes that the mean over the whole step's tokens.
            loss = (reconstruction + settings.kl_weight * divergence) * loader.dp_size / batch["num_trained_tokens"]
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total, tokens = total + reconstruction.detach(), tokens + int(batch["num_trained_tokens"])
        torch.distributed.all_reduce(total)
        metrics = {"epoch": epoch, "reconstruction": float(total) / tokens}
        if loader.dp_rank == 0:
            print("epoch {epoch} reconstruction {reconstruction:.4f}".format(**metrics), flush=True)
    with tempfile.TemporaryDirectory() as folder:
        torch.save(bare.state_dict(), Path(folder, "model.pt"))
        ray.train.report(
            metrics, checkpoint=ray.train.Checkpoint.from_directory(folder) if loader.dp_rank == 0 else None
        )


if __name__ == "__main__":
    launch(train_loop, Settings)
