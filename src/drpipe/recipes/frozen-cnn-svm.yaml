description: Paper 1's baseline. A pretrained CNN's features, unchanged, into an RBF SVM.
features:
  cnn:
    kind: embedding
    backbone: resnet18.a1_in1k
    enhance: [clahe]
    stages: []
    pooling: [mean]
    mask: false
classifiers:
  svm: {kind: svm, space: {C: [1, 10, 100], gamma: [0.1, 0.5, 2]}}
grade_by: vote
fellow_eye: false
