description: Paper 2. Frozen MobileNetV2, a regression head, and the head's layers into an SVM.
features:
  mobilenet:
    kind: embedding
    backbone: mobilenetv2_100.ra_in1k
    stages: []
    pooling: [mean]
    mask: false
  head:
    kind: dense
    input: mobilenet
    width: 256
    depth: 2
    loss: regression  # the sigmoid output is stretched over the range of grades
    epochs: 20
    dropout: 0.4
# The backbone is frozen, so augmented copies are embedded once and cached. The paper gives no count.
augment: {rotate: 180, flip: both, zoom: 0.1, crop: 0.05}
copies: 1
classifiers:
  svm: {kind: svm, space: {kernel: [rbf, polynomial, sigmoid], C: [1, 10], gamma: [0.1, 1]}}
  linear: {kind: svm, space: {kernel: linear, C: [1, 10]}}
grade_by: vote
fellow_eye: false
