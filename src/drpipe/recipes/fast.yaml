description: Frozen MobileNetV2 at 448 px, or briefly trained detectors on thousands of images.
features:
  mobilenet:
    kind: embedding
    backbone: mobilenetv2_100.ra_in1k
    size: 448
classifiers:
  ridge: {kind: kernel-ridge}
  svm: {kind: svm, balance: weights, space: {kernel: [rbf, linear], gamma: 0.3, C: 1}}
search: {max_unseen: 1000}
plans:
  - recipe: detectors
    min_images: 5000
    overrides:
      - features.network.max_images=2600
      - features.network.resample=0.5  # most errors are between grades 0 and 2
      - augment.downscale=null
