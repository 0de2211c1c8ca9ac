description: Paper 2's table 4. Raw pixels and five frozen CNNs, each with five classifiers.
features:
  pixels: {kind: pixels}
  mobilenet: &plain
    {kind: embedding, backbone: mobilenetv2_100.ra_in1k, stages: [], pooling: [mean], mask: false}
  resnet101: {<<: *plain, backbone: resnet101.a1_in1k}
  densenet169: {<<: *plain, backbone: densenet169.tv_in1k}
  vgg16: {<<: *plain, backbone: vgg16.tv_in1k}
  vgg19: {<<: *plain, backbone: vgg19.tv_in1k}
# One setting for each cell of the table, but for the SVM, whose scale matters most.
classifiers:
  svm: {kind: svm, separately: true, space: {C: [1, 10], gamma: 1}}
  mlp: {kind: mlp, separately: true, space: {alpha: 0.1}}
  adaboost: {kind: adaboost, separately: true, space: {depth: 3}}
  knn: {kind: knn, separately: true, space: {neighbours: 7}}
  forest: {kind: forest, separately: true, space: {leaf: 3}}
search: {folds: 3}
grade_by: vote
fellow_eye: false
