description: Every stage, with a tiny backbone whose weights are random.
features:
  colour: {kind: colour, size: 64, bins: 4}
  frozen: {kind: embedding, backbone: test_resnet.r160_in1k, size: 64, stages: [-2]}
  network:
    kind: fine-tuned
    backbone: test_resnet.r160_in1k
    size: 64
    stages: [-2]
    epochs: 2
    batch_size: 16
    replicas: 2
classifiers:
  ridge: {kind: kernel-ridge, space: {gamma: 0.3, penalty: [0.1, 0.3, 1, 3]}}
search: {folds: 3}
