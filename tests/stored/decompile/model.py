"""A network that btdsec recovered from a binary.

Input: float32 (batch, 1, 8, 8)
Output: float32 (batch, 3)
"""

from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1 = nn.Conv2d(1, 3, 3, padding=1)
        self.maxpool1 = nn.MaxPool2d(2)
        self.fc1 = nn.Linear(48, 3)

    def forward(self, x):
        x = F.relu(self.conv1(x))
        x = torch.flatten(self.maxpool1(x), 1)
        return F.softmax(self.fc1(x), dim=1)


def load(weights=Path(__file__).with_name("model.safetensors")):
    model = Model()
    model.load_state_dict(load_file(weights))
    return model.eval()
