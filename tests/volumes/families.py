"""Small networks that use the operators of well-known ones, each with the shape of an input."""

import torch
from torch import nn
from torch.nn import functional as F


def conv(inputs, outputs, kernel=3, **options):
    return nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, **options)


class ConvNeXt(nn.Module):
    """Layer norm, linear layers and a response norm, with the channels last."""

    def __init__(self):
        super().__init__()
        self.stem, self.spread = nn.Conv2d(3, 4, 2, 2), conv(4, 4, 7, groups=4)
        self.widen = nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 8), nn.GELU())
        self.narrow, self.gain = nn.Linear(8, 4), nn.Parameter(torch.ones(1, 1, 1, 8))
        self.head = nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 5))

    def forward(self, x):
        x = self.stem(x)
        y = self.widen(self.spread(x).permute(0, 2, 3, 1))
        strength = y.norm(dim=(1, 2), keepdim=True)
        y = y + self.gain * y * strength / strength.mean(-1, keepdim=True)
        x = x + self.narrow(y).permute(0, 3, 1, 2)
        return x, self.head(x.mean([-2, -1]))


class Cellpose(nn.Module):
    """A style, pooled by one window as large as the deepest level, steers the way up."""

    def __init__(self):
        super().__init__()
        self.top, self.deep = conv(2, 4), nn.Sequential(nn.MaxPool2d(2), conv(4, 6))
        self.steer = nn.Linear(6, 4)
        self.up = nn.Sequential(nn.Upsample(scale_factor=2), conv(6, 4))
        self.last = nn.Sequential(nn.BatchNorm2d(4), nn.ReLU(inplace=True), conv(4, 3, 1))

    def forward(self, x):
        top = self.top(x)
        deep = self.deep(top)
        style = F.avg_pool2d(deep, deep.shape[2:]).flatten(1)
        style = style / style.square().sum(1, keepdim=True) ** 0.5
        return self.last(top + self.up(deep) + self.steer(style)[..., None, None]), style


class RCAN(nn.Module):
    """Channel attention, then pixel shuffle."""

    def __init__(self):
        super().__init__()
        self.head, self.body = conv(3, 4), nn.Sequential(conv(4, 4), nn.ReLU(), conv(4, 4))
        self.gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), conv(4, 4, 1), nn.Sigmoid())
        self.tail = nn.Sequential(conv(4, 18), nn.PixelShuffle(3), conv(2, 3))

    def forward(self, x):
        y = self.body(x := self.head(x))
        return self.tail(x + y * self.gate(y))


class NAFNet(nn.Module):
    """Pads, normalises over channels, gates by halves, and shuffles down and up."""

    def __init__(self):
        super().__init__()
        self.down = nn.Sequential(nn.PixelUnshuffle(2), conv(12, 4, 1))
        self.widen = nn.Sequential(conv(4, 8, 1), conv(8, 8, groups=8))
        self.gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), conv(4, 4, 1))
        self.up = nn.Sequential(conv(4, 12, 1), nn.PixelShuffle(2))

    def forward(self, x):
        height, width = x.shape[2:]
        y = self.down(F.pad(x, (0, width % 2, 0, height % 2)))
        spread, mean = torch.var_mean(y, 1, correction=0, keepdim=True)
        left, right = self.widen((y - mean) / (spread + 1e-6).sqrt()).chunk(2, 1)
        return x + self.up(y + left * right * self.gate(left * right))[..., :height, :width]


class PSPNet(nn.Module):
    """A pyramid of pools whose sizes do not divide the features'."""

    def __init__(self):
        super().__init__()
        self.features, self.last = conv(3, 4, stride=2), conv(12, 3)
        self.levels = nn.ModuleList(
            nn.Sequential(nn.AdaptiveAvgPool2d(size), conv(4, 2, 1), nn.BatchNorm2d(2), nn.Tanh())
            for size in (1, 2, 3, 6)
        )

    def forward(self, x):
        def resized(y, like):
            return F.interpolate(y, like.shape[2:], mode="bilinear", align_corners=True)

        y = self.features(x)
        return resized(self.last(torch.cat([y, *(resized(f(y), y) for f in self.levels)], 1)), x)


class Diffusion(nn.Module):
    """A U-Net with a time step, and attention over all positions of its deepest level."""

    def __init__(self):
        super().__init__()
        self.top, self.time = nn.Conv3d(1, 4, 3, padding=1), nn.Linear(3, 4)
        self.down = nn.Sequential(nn.GroupNorm(2, 4), nn.SiLU(), nn.Conv3d(4, 4, 3, 3, 1))
        self.norm, self.qkv, self.mix = nn.GroupNorm(2, 4), nn.Conv1d(4, 12, 1), nn.Linear(4, 4)
        self.last = nn.Conv3d(8, 1, 3, padding=1)

    def forward(self, x):
        step = self.time(torch.arange(3.0).mul(7).sin().to(x))
        top = self.top(x) + step[:, None, None, None]
        deep = self.down(top)
        rows = self.qkv(self.norm(deep.view(len(x), 4, -1)))
        q, k, v = rows.unflatten(1, (3, 2, 2)).transpose(-1, -2).unbind(1)
        rows = F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        deep = deep + self.mix(rows).mT.reshape(deep.shape)
        return self.last(torch.cat([top, F.interpolate(deep, scale_factor=3)], 1))


FAMILIES = {
    "ConvNeXt": (ConvNeXt, (2, 3, 46, 52)),
    "Cellpose": (Cellpose, (2, 2, 34, 40)),
    "RCAN": (RCAN, (1, 3, 27, 34)),
    "NAFNet": (NAFNet, (1, 3, 45, 51)),
    "PSPNet": (PSPNet, (2, 3, 45, 49)),
    "diffusion U-Net": (Diffusion, (1, 1, 12, 15, 18)),
}
