description: Paper 1. A fine-tuned ImageNet CNN's features into an RBF SVM.
features:
  cnn:
    kind: fine-tuned
    backbone: resnet18.a1_in1k  # the paper names no network
    size: 224
    enhance: [clahe]            # nor a method of contrast enhancement
    stages: []
    pooling: [mean]
    mask: false
    epochs: 6
augment: {rotate: 20, flip: horizontal, zoom: 0.1}
classifiers:
  svm:
    kind: svm
    # The paper's gamma of 0.05 suits only its own scale of features, so gamma is relative here.
    space: {C: [0.1, 1, 10], gamma: [0.1, 0.5, 2], tolerance: 0.001, iterations: 1000}
grade_by: vote
fellow_eye: false
