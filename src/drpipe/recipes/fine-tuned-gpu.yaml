description: ConvNeXt-T fine-tuned at 512 px on the grade. For thousands of images, on a GPU.
extends: fine-tuned
features:
  network:
    backbone: convnext_tiny.fb_in22k
    size: 512
    stages: [-2, -1]
    depth: null
    optimiser: adamw
    learning_rate: 0.0002
    dropout: 0.2
    batch_size: 32
