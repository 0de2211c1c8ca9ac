description: Paper 5. Hypertensive retinopathy by a depthwise-separable CNN and a linear SVM.
task: hypertensive
features:
  cnn:
    kind: separable
    size: 224  # the paper's images are larger; raise this on a GPU
    enhance: [lab-gamma]
    epochs: 20
    patience: 10
    batch_size: 16
# Only training images are augmented; the paper evaluates on its augmented set.
augment: {rotate: 180, flip: horizontal, zoom: 0.1, crop: 0.05, shear: 0.05}
classifiers:
  svm: {kind: svm, space: {kernel: linear, C: [0.1, 1, 10, 100]}}
search: {objective: accuracy, unseen: 0.3}
grade_by: vote
fellow_eye: false
