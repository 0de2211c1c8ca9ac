description: Quick, with no network, for tests of everything around the model.
features:
  texture: {kind: glcm, size: 128}
  colour: {kind: colour, size: 128, bins: 4}
classifiers:
  ridge: {kind: kernel-ridge, space: {gamma: 0.3, penalty: [0.1, 1]}}
search: {folds: 3}
