"""torchvision's models of classification, segmentation, detection, video and optical flow."""

from functools import partial
from typing import Any

import torch
from cases import Case, Cases, WithLoss, classifier, regression, regressor
from torch import Tensor, nn
from torchvision import models, ops
from torchvision.models import detection, segmentation, video
from torchvision.models._utils import IntermediateLayerGetter


def _backbone() -> nn.Module:
    """Gives 24 channels as "low", and 40 as "high"."""
    features = models.mobilenet_v3_small().features[:5]
    return IntermediateLayerGetter(features, {"2": "low", "4": "high"})


def _pyramid() -> nn.Module:
    features = models.mobilenet_v3_small().features[:5]
    return detection.backbone_utils.BackboneWithFPN(features, {"2": "0", "4": "1"}, [24, 40], 32)


def deeplab() -> Case:
    body = IntermediateLayerGetter(models.mobilenet_v3_small().features[:5], {"2": "aux", "4": "out"})
    head = segmentation.deeplabv3.DeepLabHead(40, 3, (1, 2, 3))
    return regressor(segmentation.DeepLabV3(body, head, segmentation.fcn.FCNHead(24, 3)), _images())


def dense_detector(kind: type[nn.Module]) -> Case:
    def loss(m: nn.Module, images: Tensor, boxes: Tensor, labels: Tensor) -> Tensor:
        targets = [{"boxes": boxes[at], "labels": labels[at]} for at in range(len(images))]
        return sum(m(list(images), targets).values())

    anchors = detection.anchor_utils.AnchorGenerator([(8,), (16,), (32,)], [(1.0,)] * 3)
    model = kind(_pyramid(), 3, min_size=64, max_size=64, anchor_generator=anchors)
    boxes = 20 * torch.rand(2, 2, 4) + torch.tensor([0, 0, 30, 30])
    return WithLoss(model, loss), (torch.rand(2, 3, 64, 64), boxes, torch.randint(1, 3, (2, 2)))


def video_resnet() -> Case:
    resnet = video.resnet
    model = resnet.VideoResNet(resnet.BasicBlock, [resnet.Conv2Plus1D] * 4, [1] * 4, resnet.R2Plus1dStem, 10)
    model.layer3 = model.layer4 = nn.Identity()
    model.fc = nn.Linear(128, 10)
    return classifier(model, 2, 3, 4, 24, 24)


def multiscale_video() -> Case:
    blocks = [
        video.mvit.MSBlockConfig(1, 16, 32, [3, 3, 3], [3, 3, 3], [1, 1, 1], [1, 2, 2]),
        video.mvit.MSBlockConfig(2, 32, 32, [3, 3, 3], [3, 3, 3], [1, 2, 2], [1, 2, 2]),
    ]
    model = video.MViT(
        (32, 32), 4, blocks, True, False, True, True, num_classes=10, stochastic_depth_prob=0.2
    )
    return classifier(model, 2, 3, 4, 32, 32)


def optical_flow() -> Case:
    def loss(m: Any, first: Tensor, second: Tensor) -> Tensor:
        return regression(m(first, second, num_flow_updates=2))

    return WithLoss(models.optical_flow.raft_small(), loss), tuple(torch.randn(2, 1, 3, 128, 128))


def _images() -> Tensor:
    return torch.randn(4, 3, 64, 64)


_SWIN: dict[str, Any] = {"embed_dim": 12, "depths": [2, 2], "num_heads": [2, 2], "num_classes": 10}

CASES: Cases = {
    "shufflenet": lambda: classifier(models.ShuffleNetV2([2, 2, 2], [8, 16, 32, 32, 64], 10), 4, 3, 64, 64),
    "densenet": lambda: classifier(models.DenseNet(8, (2, 2), 16, num_classes=10), 4, 3, 32, 32),
    "squeezenet": lambda: classifier(models.squeezenet1_1(num_classes=10), 2, 3, 64, 64),
    "vit": lambda: classifier(models.VisionTransformer(32, 8, 2, 2, 32, 48, num_classes=10), 2, 3, 32, 32),
    "swin": lambda: classifier(models.SwinTransformer([4, 4], window_size=[3, 3], **_SWIN), 2, 3, 32, 32),
    "maxvit": lambda: classifier(
        models.MaxVit((32, 32), 16, 2, [16, 32], [1, 1], 8, 0.2, num_classes=10), 4, 3, 32, 32
    ),
    "deeplabv3": deeplab,
    "lraspp": lambda: regressor(segmentation.LRASPP(_backbone(), 24, 40, 3, 16), _images()),
    "retinanet": partial(dense_detector, detection.RetinaNet),
    "fcos": partial(dense_detector, detection.FCOS),
    "box-losses": lambda: (
        WithLoss(
            nn.Linear(6, 4),
            lambda m, x, boxes: (
                ops.complete_box_iou_loss(boxes + m(x) / 9, boxes, "mean")
                + ops.generalized_box_iou(boxes + m(x) / 9, boxes).mean()
                + ops.sigmoid_focal_loss(m(x), (boxes > 1).to(x.dtype), reduction="mean")
            ),
        ),
        (torch.randn(8, 6), torch.rand(8, 4) + torch.tensor([0, 0, 2, 2])),
    ),
    "r2plus1d": video_resnet,
    "mvit": multiscale_video,
    "swin3d": lambda: classifier(
        partial(video.SwinTransformer3d, **_SWIN)([2, 4, 4], window_size=[2, 3, 3]), 2, 3, 8, 24, 24
    ),
    "raft": optical_flow,
}
