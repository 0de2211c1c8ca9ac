description: MobileNetV2 fine-tuned at 448 px on the grade. For thousands of images, on a CPU.
features:
  network:
    kind: fine-tuned
    backbone: mobilenetv2_100.ra_in1k
    size: 448
    enhance: [flatten]
    stages: [blocks.5.0.bn1]  # the last layer at stride 16; the rest would blur small lesions
    pooling: [mean, max]
    mask: false
    views: 2
    depth: 8
    replicas: 4
    loss: regression
    optimiser: muon
    learning_rate: 0.001
    schedule: trapezoid
    weight_decay: 0.05
    dropout: 0
    batch_size: 16
    resample: 0.5
    epochs: 16
    epoch_size: 10000
    early_stopping: false  # the schedule ends at the best weights; validation would add noise
augment: {rotate: 180, flip: both, zoom: 0.1, colour: 0.1, downscale: 200}
classifiers:
  head: {kind: head}
  ridge: {kind: kernel-ridge}
  svm: {kind: svm, balance: weights, space: {kernel: rbf, gamma: 0.3, C: 1}}
