extends: cnn-svm
description: Paper 1's baseline. The fine-tuned CNN with its own linear head.
classifiers:
  svm: null
  head: {kind: head}
