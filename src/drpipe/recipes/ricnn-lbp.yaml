extends: ricnn
description: Paper 4. The same with LBP maps, at radii 1-5 in four variants.
features:
  maps: {kind: lbp, enhance: [grey], maps: 28}
