"""The peer: one of timm's networks, all layers fine-tuned with AdamW, one-cycle, channels-last.

python timm_finetune.py train DATA MODEL_FILE SEED RECIPE
python timm_finetune.py test DATA MODEL_FILE RECIPE       # prints the accuracy on DATA/test

RECIPE is a key of RECIPES. Without DATA/val, the last epoch's model is kept. It takes a GPU if
there is one, and bfloat16 on a CPU that has instructions for it.
"""

import os
import sys

import timm
import torch
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

# The network, its input's side, the epochs, the chance of a flip, and the backbone's rate.
RECIPES = {
    "usual": ("resnet18.a1_in1k", 224, 5, 0.5, 1e-3),
    "careful": ("resnet18.a1_in1k", 112, 10, 0.0, 1e-3),
    "strong": ("convnext_tiny.fb_in22k", 224, 5, 0.0, 1e-4),
    "strong_small": ("convnext_tiny.fb_in22k", 128, 5, 0.0, 1e-4),  # For images under that size.
}
NETWORK, SIDE, EPOCHS, FLIP, RATE = RECIPES[sys.argv.pop()]
BATCH, HEAD_RATE = 32, 1e-3
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
HAS_BFLOAT16 = torch.cpu._is_avx512_bf16_supported()


def loader(folder: str, model: torch.nn.Module, training: bool) -> DataLoader:
    settings = timm.data.resolve_model_data_config(model) | {"input_size": (3, SIDE, SIDE)}
    extra = {"scale": (0.5, 1.0), "color_jitter": None, "hflip": FLIP} if training else {}
    transform = timm.data.create_transform(**settings, is_training=training, **extra)
    return DataLoader(ImageFolder(folder, transform), BATCH, shuffle=training)


def forward(model: torch.nn.Module, images: torch.Tensor) -> torch.Tensor:
    with torch.autocast("cpu", enabled=HAS_BFLOAT16):
        return model(images.to(DEVICE, memory_format=torch.channels_last)).float().cpu()


@torch.inference_mode()
def accuracy(model: torch.nn.Module, batches: DataLoader) -> float:
    model.eval()
    right = [forward(model, images).argmax(1) == labels for images, labels in batches]
    return torch.cat(right).float().mean().item()


def build(data: str, pretrained: bool) -> torch.nn.Module:
    classes = len(ImageFolder(f"{data}/train").classes)
    model = timm.create_model(NETWORK, pretrained=pretrained, num_classes=classes)
    return model.to(DEVICE, memory_format=torch.channels_last)


def train(data: str, model_file: str, seed: str) -> None:
    torch.manual_seed(int(seed))
    model = build(data, pretrained=True)
    batches = loader(f"{data}/train", model, True)
    validation = os.path.isdir(f"{data}/val") and loader(f"{data}/val", model, False)
    head = set(model.get_classifier().parameters())
    backbone = [parameter for parameter in model.parameters() if parameter not in head]
    optimizer = torch.optim.AdamW([{"params": backbone}, {"params": list(head)}])
    steps = EPOCHS * len(batches)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, [RATE, HEAD_RATE], steps)
    best = -1.0
    for _ in range(EPOCHS):
        model.train()
        for images, labels in batches:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(forward(model, images), labels).backward()
            optimizer.step()
            schedule.step()
        score = accuracy(model, validation) if validation else 0
        if score >= best:
            best = score
            torch.save(model.state_dict(), model_file)


def test(data: str, model_file: str) -> None:
    model = build(data, pretrained=False)
    model.load_state_dict(torch.load(model_file))
    print(accuracy(model, loader(f"{data}/test", model, False)))


if __name__ == "__main__":
    {"train": train, "test": test}[sys.argv[1]](*sys.argv[2:])
