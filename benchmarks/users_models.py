"""Typical user-defined models, for the speed benchmark."""

import torch
from torch import nn
from torch.nn import functional as F


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc1, self.fc2 = nn.Linear(784, 128), nn.Linear(128, 10)

    def forward(self, x):
        return self.fc2(F.relu(self.fc1(x.view(x.size(0), -1))))


class CnnWithDropout(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.conv2, self.drop = nn.Conv2d(1, 10, 5), nn.Conv2d(10, 20, 5), nn.Dropout2d()
        self.fc1, self.fc2 = nn.Linear(320, 50), nn.Linear(50, 10)

    def forward(self, x):
        x = F.relu(F.max_pool2d(self.conv1(x), 2))
        x = F.relu(F.max_pool2d(self.drop(self.conv2(x)), 2))
        x = F.dropout(F.relu(self.fc1(x.view(-1, 320))), training=self.training)
        return self.fc2(x)


class CifarCnn(nn.Module):
    """The layers of pfl's CIFAR-10 benchmark."""

    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 64, 3), nn.ReLU(), nn.MaxPool2d(2))
        self.head = nn.Sequential(nn.Linear(64 * 14 * 14, 128), nn.ReLU(), nn.Dropout(0.5), nn.Linear(128, 10))

    def forward(self, x):
        return self.head(torch.flatten(F.dropout(self.features(x), 0.25, self.training), 1))


class ResidualMlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.input_layer, self.output_layer = nn.Linear(784, 96), nn.Linear(96, 10)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(96), nn.Linear(96, 192), nn.GELU(), nn.Linear(192, 96)) for _ in range(2)
        )

    def forward(self, x):
        x = self.input_layer(x.flatten(1))
        for block in self.blocks:
            x = x + block(x)
        return self.output_layer(x)


class NormalizedCnn(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.norm1 = nn.Conv2d(1, 16, 3, 2, 1), nn.BatchNorm2d(16)
        self.conv2, self.norm2 = nn.Conv2d(16, 16, 3, 1, 1), nn.BatchNorm2d(16)
        self.output_layer = nn.Linear(16 * 7 * 7, 10)

    def forward(self, x):
        x = F.relu(self.norm1(self.conv1(x)))
        x = F.relu(x + self.norm2(self.conv2(x)))
        return self.output_layer(F.avg_pool2d(x, 2).flatten(1))


class WideAndBranching(nn.Module):
    """5.8 million parameters, and a data-dependent branch that forces the sequential trainer."""

    def __init__(self):
        super().__init__()
        self.input_layer, self.hidden_layer, self.output_layer = (
            nn.Linear(784, 2048),
            nn.Linear(2048, 2048),
            nn.Linear(2048, 10),
        )

    def forward(self, x):
        x = F.relu(self.hidden_layer(F.relu(self.input_layer(x.flatten(1)))))
        return self.output_layer(x / 2 if x.mean() > 5 else x)


class RowLstm(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.output_layer = nn.LSTM(28, 64, batch_first=True), nn.Linear(64, 10)

    def forward(self, x):
        return self.output_layer(self.lstm(x.squeeze(1))[0][:, -1])


class RowTransformer(nn.Module):
    """Two encoder layers with PyTorch's default dropout, whose tokens are the rows of an image."""

    def __init__(self, width=32):
        super().__init__()
        self.input_layer, self.output_layer = nn.Linear(28, width), nn.Linear(width, 10)
        self.positions = nn.Parameter(torch.zeros(28, width))
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(width, 4, 2 * width, batch_first=True), 2)

    def forward(self, x):
        return self.output_layer(self.encoder(self.input_layer(x.squeeze(1)) + self.positions).mean(1))


class ShakespeareLstm(nn.Module):
    """The sizes of LEAF's model, which predicts the next of 80 characters."""

    def __init__(self):
        super().__init__()
        self.embedding, self.output_layer = nn.Embedding(80, 8), nn.Linear(256, 80)
        self.lstm = nn.LSTM(8, 256, 2, batch_first=True)

    def forward(self, tokens):
        return self.output_layer(self.lstm(self.embedding(tokens))[0][:, -1])


class GptBlock(nn.Module):
    def __init__(self, width, head_count):
        super().__init__()
        self.head_count, self.output_layer = head_count, nn.Linear(width, width)
        self.projection = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        heads = (part.unflatten(2, (self.head_count, -1)).transpose(1, 2) for part in self.projection(x).chunk(3, 2))
        x = x + self.output_layer(F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class TinyGpt(nn.Module):
    """Predicts the character after 32 others, of 80, with the embedding as its output layer."""

    def __init__(self):
        super().__init__()
        self.embedding, self.positions = nn.Embedding(80, 64), nn.Parameter(torch.zeros(32, 64))
        self.blocks = nn.Sequential(GptBlock(64, 4), GptBlock(64, 4), nn.LayerNorm(64))
        nn.init.normal_(self.embedding.weight, std=0.02)

    def forward(self, tokens):
        return F.linear(self.blocks(self.embedding(tokens) + self.positions)[:, -1], self.embedding.weight)
