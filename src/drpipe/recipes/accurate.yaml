extends: default
description: The default averaged with lesion detectors and a fine-tuned ConvNeXt. For a GPU.
features:
  dinov2: {stages: [5, 8, 11]}
  lesions:
    kind: detectors
    backbone: vit_base_patch14_dinov2.lvd142m
    size: 448
    stages: [7]
  tuned:
    kind: fine-tuned
    backbone: convnext_tiny.fb_in22k
    size: 320
    stages: [-2, -1]
    pooling: [mean, max]
    views: 2
    depth: 6
    loss: regression
    epochs: 5
    learning_rate: 0.0003
    batch_size: 16
    weight_decay: 0.05
augment: {rotate: 180, flip: both, zoom: 0.08, colour: 0.1}
classifiers:
  # Not searched: the fine-tuned network leaves too few patients unseen to choose on.
  ridge: {inputs: [dinov2, convnext], space: {gamma: 0.3, penalty: 0.1}}
  detectors: {kind: head, inputs: lesions}
  head: {kind: head, inputs: tuned}
search: {combine: average}
plans:
  - recipe: fine-tuned-gpu
    min_images: 10000
    overrides: [features.network.size=768, features.network.epochs=30, features.network.views=4]
