description: Lesion detectors on frozen DINOv2 at 448 px. For thousands of images, on a CPU.
features:
  network:
    kind: detectors
    backbone: vit_small_patch14_dinov2.lvd142m
    size: 448
    stages: [5]  # as good as the ninth block, in two thirds of the time
    skip_corners: true
    folds: 1
    teams: 2
    width: 24
    dropout: 0.15
    epochs: 6
    max_images: 12000
    in_memory: 4000
augment: {downscale: 200}
classifiers:
  head: {kind: head}
  ridge: {kind: kernel-ridge}
  svm: {kind: svm, balance: weights, space: {kernel: rbf, gamma: 0.3, C: 1}}
