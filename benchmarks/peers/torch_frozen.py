"""Our default recipe as a plain PyTorch script: frozen DINOv2-small and a logistic regression.

It exports and verifies nothing. Its commands, and its precision, are those of timm_finetune.py.
"""

import sys

import joblib
import numpy as np
import timm
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder
from transformers import AutoModel

SIZE, PENALTIES = 168, (100, 30, 10, 3, 1, 0.1)


@torch.inference_mode()
@torch.autocast("cpu", enabled=torch.cpu._is_avx512_bf16_supported())
def features(model: torch.nn.Module, folder: str) -> tuple[np.ndarray, np.ndarray]:
    transform = timm.data.create_transform(SIZE, interpolation="bicubic", crop_pct=0.875)
    images = ImageFolder(folder, transform)
    outputs = (model(batch).last_hidden_state for batch, _ in DataLoader(images, 16))
    pooled = [torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1) for tokens in outputs]
    return torch.cat(pooled).float().numpy(), np.array(images.targets)


def backbone() -> torch.nn.Module:
    return AutoModel.from_pretrained("facebook/dinov2-small").eval()


def train(data: str, model_file: str, _seed: str) -> None:
    model = backbone()
    (x, y), (x_val, y_val) = (features(model, f"{data}/{split}") for split in ("train", "val"))
    centre = x.mean(axis=0)
    scale = 1 / (x - centre).std()
    x, x_val = (x - centre) * scale, (x_val - centre) * scale
    heads = [LogisticRegression(C=1 / penalty, max_iter=500).fit(x, y) for penalty in PENALTIES]
    best = max(
        heads, key=lambda h: (h.score(x_val, y_val), -log_loss(y_val, h.predict_proba(x_val)))
    )
    joblib.dump((centre, scale, best), model_file)


def test(data: str, model_file: str) -> None:
    centre, scale, head = joblib.load(model_file)
    x, y = features(backbone(), f"{data}/test")
    print(head.score((x - centre) * scale, y))


if __name__ == "__main__":
    {"train": train, "test": test}[sys.argv[1]](*sys.argv[2:])
