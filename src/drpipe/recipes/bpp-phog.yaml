description: Paper 3. Pyramids of binary patterns and gradients, into eight classical classifiers.
features:
  bpp: {kind: bpp, enhance: [grey, equalise]}
  phog: {kind: phog, enhance: [grey, equalise]}
# The paper runs each classifier at one setting. Its 10 folds are `drpipe compare --folds 10`.
classifiers:
  bayes-net: {kind: bayes-net, space: {features: 128, bins: 3}}
  naive-bayes: {kind: naive-bayes, space: {smoothing: 0.001}}
  logistic: {kind: logistic, space: {C: 0.01}}
  svm: {kind: svm, space: {C: [1, 10], gamma: 1}}
  knn: {kind: knn, space: {neighbours: 7}}
  tree: {kind: tree, space: {prune: 12}}
  adaboost: {kind: adaboost, space: {depth: 3}}
  forest: {kind: forest, space: {leaf: 2}}
search: {folds: 3}
grade_by: vote
fellow_eye: false
