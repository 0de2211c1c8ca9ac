extends: frozen-cnn-svm
description: Paper 1's baseline. Colour histogram, GLCM and LBP into an RBF SVM.
features:
  cnn: null
  colour: {kind: colour}
  glcm: {kind: glcm, enhance: [green, clahe]}
  lbp: {kind: lbp, enhance: [green, clahe], radii: [1, 2, 3], variants: [nri_uniform]}
