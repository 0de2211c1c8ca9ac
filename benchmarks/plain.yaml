description: What plain_script.py does, and the papers' usual method.
features:
  mobilenet:
    kind: embedding
    backbone: mobilenetv2_100.ra_in1k
    size: 448
    stages: []
    pooling: [mean]
    mask: false
classifiers:
  svm: {kind: svm, space: {C: [0.3, 1, 10, 100], gamma: [0.1, 0.3, 1, 3]}}
search: {objective: accuracy}
grade_by: vote
fellow_eye: false
